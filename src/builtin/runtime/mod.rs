//! `WORKER_RUNTIME`: Lambda runtime clients, kept warm beside the worker and given one task at a time.

mod api;
mod output;
mod process;

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};
use tracing::Span;

use super::process::{Groups, Program, Slots};
use crate::config::ActivitySpec;
use crate::handler::{Answer, BoxFuture, Context, Failure, Handler, Nature, Scope, Starting};
use crate::model::{Changes, Error, ErrorKind};
use process::Process;

/// The error says what is wrong with the setting, and the fix.
pub(super) fn handler(command_line: &str, spec: &ActivitySpec, changes: Changes) -> Result<Arc<dyn Handler>, String> {
    let groups = Groups::new();
    Ok(Arc::new(Runtime(Arc::new(Pool {
        program: Program::find(command_line)?,
        spec: spec.clone(),
        slots: Slots::new(spec, groups.clone(), changes.clone()),
        groups,
        state: Mutex::default(),
        queued: Notify::new(),
        changes,
    }))))
}

struct Runtime(Arc<Pool>);

struct Pool {
    program: Program,
    spec: ActivitySpec,
    groups: Arc<Groups>,
    slots: Arc<Slots>,
    state: Mutex<State>,
    queued: Notify,
    /// Hears when a process has become ready, or has failed to.
    changes: Changes,
}

#[derive(Default)]
struct State {
    runtime: Option<Handle>,
    /// Those that are starting too.
    processes: usize,
    /// Those that have asked for an invocation, whether or not they have one now.
    ready: usize,
    jobs: VecDeque<Job>,
    /// Why a process could not start. The next drain tries again.
    fault: Option<String>,
}

struct Job {
    input: String,
    context: Context,
    span: Span,
    /// Its receiver is dropped when the task is cancelled.
    answer: oneshot::Sender<Answer>,
}

impl Handler for Runtime {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let pool = self.0.clone();
        Box::pin(async move {
            let (_slot, (answer, answered)) = (pool.slots.occupy(), oneshot::channel());
            {
                let mut state = pool.state();
                state.jobs.push_back(Job { input, context, span: Span::current(), answer });
                // The process that the poll was opened for may have died since.
                pool.grow_to(1, state);
            }
            pool.queued.notify_one();
            answered.await.unwrap_or_else(|_| {
                Err(Failure::retryable("no runtime process could be started").of_nature(Nature::NotCalled))
            })
        })
    }

    fn start(&self, _: &Arc<Scope>) -> Option<Starting> {
        self.warm_up()
    }

    fn warm_up(&self) -> Option<Starting> {
        let pool = self.0.clone();
        Some(Box::pin(async move {
            {
                let mut state = pool.state();
                (state.runtime, state.fault) = (Some(Handle::current()), None);
            }
            loop {
                let changed = pool.changes.next();
                if let Some(error) = pool.error() {
                    return Err(error);
                }
                if pool.has_room(0) {
                    return Ok(());
                }
                changed.await;
            }
        }))
    }

    fn has_room(&self, claimed: usize) -> bool {
        self.0.has_room(claimed)
    }

    fn error(&self) -> Option<Error> {
        self.0.error()
    }

    fn may_be_unavailable(&self) -> bool {
        true
    }

    fn is_lambda_handler(&self) -> bool {
        true
    }

    fn shut_down(&self) {
        self.0.groups.shut_down();
    }
}

impl Pool {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    fn error(&self) -> Option<Error> {
        let fault = self.state().fault.clone()?;
        Some(Error::new(ErrorKind::HandlerUnavailable, format!("the runtime of {} {fault}", self.spec.name)))
    }

    fn has_room(self: &Arc<Self>, claimed: usize) -> bool {
        let limit = self.slots.limit_for(claimed);
        let state = self.state();
        if state.fault.is_some() {
            return false;
        }
        let has_room = claimed < state.ready.min(limit);
        self.grow_to(limit.min(claimed + 1), state);
        has_room
    }

    /// Takes the lock to release it first: a runtime that is shutting down drops a future as it is spawned.
    fn grow_to(self: &Arc<Self>, processes: usize, mut state: MutexGuard<'_, State>) {
        let Some(runtime) = state.runtime.clone().filter(|_| state.processes < processes) else { return };
        state.processes += 1;
        drop(state);
        runtime.spawn(Counted { pool: self.clone(), is_ready: false }.serve());
    }
}

/// A process's place in the pool's counts, which it gives up however its future ends.
struct Counted {
    pool: Arc<Pool>,
    is_ready: bool,
}

impl Counted {
    /// One process's life: it starts, and then takes jobs until it dies, is cancelled or is one too many.
    async fn serve(mut self) {
        let pool = self.pool.clone();
        let mut process = match Process::start(&pool).await {
            Ok(process) => process,
            Err(fault) => return pool.state().fault = Some(fault),
        };
        self.is_ready = true;
        pool.state().ready += 1;
        pool.changes.announce();
        loop {
            let job = pool.state().jobs.pop_front();
            match job {
                Some(job) if job.answer.is_closed() => {}
                Some(job) => {
                    if !process.run(job).await {
                        return;
                    }
                }
                None if pool.slots.limit() < pool.state().ready => return,
                // A wake-up that loses is passed on to another process.
                None => tokio::select! {
                    biased;
                    () = process.until_dead() => return,
                    () = pool.queued.notified() => {}
                },
            }
        }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let (pool, mut state) = (&self.pool, self.pool.state());
        (state.processes, state.ready) = (state.processes - 1, state.ready - usize::from(self.is_ready));
        if state.processes == 0 && !self.is_ready {
            state.jobs.clear();
        } else if !state.jobs.is_empty() {
            pool.queued.notify_one();
            pool.grow_to(1, state);
        }
        pool.changes.announce();
    }
}
