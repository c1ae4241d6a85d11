//! `WORKER_RUNTIME`: Lambda runtime clients, kept warm beside the worker and given one task at a time.

mod api;
mod environment;
mod output;
mod process;
mod starts;

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout};
use tracing::{Span, warn};

use super::process::{Ceiling, Groups, Program, Slots, remove_leftovers};
use crate::config::ActivitySpec;
use crate::config::settings::PROCESSES;
use crate::handler::{Answer, BoxFuture, Context, Failure, Handler, Nature, Scope, Starting};
use crate::model::{Changes, Error, ErrorKind};
use crate::telemetry::inside_lambda;
use process::{Job, Process, Shared};
use starts::Starts;

/// The error says what is wrong with the setting, and the fix.
pub(super) fn handler(command_line: &str, spec: &ActivitySpec, changes: Changes) -> Result<Arc<dyn Handler>, String> {
    if inside_lambda() {
        remove_leftovers();
    }
    let groups = Groups::new();
    Ok(Arc::new(Runtime(Arc::new(Pool {
        shared: Arc::new(Shared {
            program: Program::find(command_line)?,
            spec: spec.clone(),
            slots: Slots::new(&spec.name, Ceiling::Fixed(spec.processes), groups.clone(), changes.clone()),
            groups,
        }),
        state: Mutex::default(),
        queued: Notify::new(),
        changes,
    }))))
}

struct Runtime(Arc<Pool>);

struct Pool {
    shared: Arc<Shared>,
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
    starts: Starts,
    /// Why not one process could start. The next drain tries again.
    fault: Option<String>,
}

impl Handler for Runtime {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let pool = self.0.clone();
        Box::pin(async move {
            let _slot = pool.shared.slots.occupy();
            let (answer, answered) = oneshot::channel();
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
                state.runtime = Some(Handle::current());
                state.fault = None;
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

    fn why_no_room(&self) -> Option<String> {
        let most = self.0.shared.spec.processes;
        (self.0.state().ready >= most).then(|| {
            format!(
                "{PROCESSES} is {most}, and every runtime process is busy. Processes share /tmp, so raise it only if \
                 the handler keeps no file at a fixed path"
            )
        })
    }

    fn error(&self) -> Option<Error> {
        self.0.error()
    }

    fn is_lambda_handler(&self) -> bool {
        true
    }

    fn shut_down(&self) {
        self.0.shared.groups.shut_down();
    }
}

impl Pool {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    fn error(&self) -> Option<Error> {
        let fault = self.state().fault.clone()?;
        Some(Error::new(ErrorKind::HandlerUnavailable, format!("the runtime of {} {fault}", self.shared.spec.name)))
    }

    fn has_room(self: &Arc<Self>, claimed: usize) -> bool {
        let limit = self.shared.slots.limit_for(claimed);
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
        if state.processes >= processes || (state.processes > 0 && state.starts.is_waiting(Instant::now())) {
            return;
        }
        let Some(runtime) = state.runtime.clone() else { return };
        state.processes += 1;
        drop(state);
        runtime.spawn(Counted { pool: self.clone(), is_ready: false }.serve());
    }

    /// A start that hangs is killed and made again.
    async fn start_process(&self) -> Result<Process, String> {
        loop {
            let limit = self.state().starts.timeout();
            if let Ok(started) = timeout(limit, Process::start(&self.shared)).await {
                return started;
            }
            let seconds = limit.as_secs();
            warn!(
                activity = self.shared.spec.name,
                "a runtime process was not ready after {seconds} s, and is started again"
            );
            self.state().starts.timed_out();
        }
    }

    /// One process that works is enough, so only the failure of the last stops the claiming.
    fn start_failed(&self, fault: String) {
        let mut state = self.state();
        if state.processes == 1 {
            state.fault = Some(fault);
            return;
        }
        let seconds = state.starts.failed(Instant::now()).as_secs();
        drop(state);
        if !self.shared.groups.are_shut_down() {
            warn!(
                activity = self.shared.spec.name,
                "an additional runtime process {fault}. It is tried again in {seconds} s"
            );
        }
    }
}

/// A process's place in the pool's counts, which it gives up however its future ends.
struct Counted {
    pool: Arc<Pool>,
    is_ready: bool,
}

impl Counted {
    /// One process's life: it starts, and then takes jobs until it dies, is cancelled, has grown too large
    /// or is one too many.
    async fn serve(mut self) {
        let pool = self.pool.clone();
        let mut process = match pool.start_process().await {
            Ok(process) => process,
            Err(fault) => return pool.start_failed(fault),
        };
        self.is_ready = true;
        pool.state().ready += 1;
        pool.state().starts.succeeded();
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
                None if pool.shared.slots.limit() < pool.state().ready => return,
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
        let pool = &self.pool;
        let mut state = pool.state();
        state.processes -= 1;
        state.ready -= usize::from(self.is_ready);
        if state.processes == 0 && !self.is_ready {
            state.jobs.clear();
        } else if !state.jobs.is_empty() {
            pool.queued.notify_one();
            pool.grow_to(1, state);
        }
        pool.changes.announce();
    }
}
