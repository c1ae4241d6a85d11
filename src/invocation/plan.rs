//! What a worker keeps from one invocation to the next.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;
use tracing::instrument::WithSubscriber;
use tracing::warn;

use super::wake::Gate;
use crate::config::settings::{CONCURRENCY, MAX_POLLERS};
use crate::config::{ActivitySpec, Config, refuse};
use crate::drain::{Host, Served};
use crate::handler::BoxFuture;
use crate::model::{Changes, Error, Summary, before, sleep_until_some};
use crate::service::MAX_CALLS_IN_FLIGHT;

/// What a hook must leave of the deadline, for the logs and the reply.
const FOR_THE_REPLY: Duration = Duration::from_millis(300);

pub(crate) type ReplyHook = Arc<dyn Fn(Result<Summary, Error>) -> BoxFuture<()> + Send + Sync>;

/// The checked settings, and a handler for each of their activities.
pub(crate) struct Plan {
    pub(crate) config: Config,
    pub(crate) served: Vec<Served>,
    pub(crate) changes: Changes,
    reply_hooks: Vec<ReplyHook>,
    pub(super) gate: Gate,
}

impl Plan {
    pub(crate) fn new(config: Config, served: Vec<Served>, changes: Changes, reply_hooks: Vec<ReplyHook>) -> Self {
        Self { config, served, changes, reply_hooks, gate: Gate::default() }
    }

    /// Awaits the program's hooks, where handlers run.
    pub(crate) async fn before_reply(&self, host: &Host, result: &Result<Summary, Error>) {
        for hook in &self.reply_hooks {
            let (hook, result) = (hook.clone(), result.clone());
            let running = host.handler_runtime.spawn(async move { hook(result).await }.with_current_subscriber());
            // Dropping the handle ends the hook, so that it can't wake in the next invocation.
            tokio::select! {
                biased;
                _ = AbortOnDropHandle::new(running) => {}
                () = sleep_until_some(host.lifetime.deadline().map(|at| before(at, FOR_THE_REPLY))) => warn!("a before_reply hook was given up on at the deadline"),
            }
        }
    }

    pub(crate) fn shut_down(&self) {
        self.served.iter().for_each(|served| served.handler.shut_down());
    }

    /// Refuses settings that could run a Lambda function out of file descriptors.
    pub(crate) fn require_fit_in_lambda(&self) -> Result<(), Error> {
        const LIMIT: usize = 1_024;
        const FOR_THE_PROCESS: usize = 64;
        let polls: usize = self.config.activities.iter().map(|spec| spec.max_pollers.min(spec.concurrency)).sum();
        let calls_function = |spec: &&ActivitySpec| spec.function().is_some();
        let calls: usize = self.config.activities.iter().filter(calls_function).map(|spec| spec.concurrency).sum();
        // Commands and runtimes start no process that there are no descriptors for.
        let needed = FOR_THE_PROCESS + MAX_CALLS_IN_FLIGHT + polls + calls;
        if needed <= LIMIT {
            return Ok(());
        }
        let setting = if calls > polls { CONCURRENCY.variable() } else { MAX_POLLERS.variable() };
        refuse(&[format!(
            "the activities may have {polls} polls and {calls} function calls open, which can take {needed} file descriptors, and Lambda \
             allows {LIMIT}; lower {setting} by {} in all, or serve fewer activities from one function",
            needed - LIMIT
        )])
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        self.shut_down();
    }
}
