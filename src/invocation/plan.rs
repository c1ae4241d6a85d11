//! What a worker keeps from one invocation to the next.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;
use tracing::instrument::WithSubscriber;
use tracing::warn;

use super::reading::Machines;
use super::unwatched::Unwatched;
use crate::config::{Config, refuse};
use crate::drain::{Host, Served};
use crate::handler::BoxFuture;
use crate::lease::MemoryTable;
use crate::model::{Changes, Error, Summary, before, sleep_until_some};

/// What a hook must leave of the deadline, for the logs and the reply.
const FOR_THE_REPLY: Duration = Duration::from_millis(300);

pub(crate) type ReplyHook = Arc<dyn Fn(Result<Summary, Error>) -> BoxFuture<()> + Send + Sync>;

/// The checked settings, and a handler for each of their activities.
pub(crate) struct Plan {
    pub(crate) config: Config,
    pub(crate) served: Vec<Served>,
    pub(crate) changes: Changes,
    /// Used only without a DynamoDB table.
    pub(crate) memory_table: MemoryTable,
    reply_hooks: Vec<ReplyHook>,
    pub(super) unwatched: Unwatched,
    pub(super) machines: Machines,
}

impl Plan {
    pub(crate) fn new(config: Config, served: Vec<Served>, changes: Changes, reply_hooks: Vec<ReplyHook>) -> Self {
        Self {
            config,
            served,
            changes,
            memory_table: MemoryTable::default(),
            reply_hooks,
            unwatched: Unwatched::default(),
            machines: Machines::default(),
        }
    }

    /// Reads these machines from now on, and forgets what others have said.
    #[cfg(feature = "stand-in")]
    pub(crate) fn read_machines(&mut self, machines: Vec<crate::model::Arn>) {
        self.config.read_machines = machines;
        self.machines = Machines::default();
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
                () = sleep_until_some(host.lifetime.deadline().map(|at| before(at, FOR_THE_REPLY))) => warn!(
                    "a before_reply hook was cancelled, because it had not finished by the deadline"
                ),
            }
        }
    }

    pub(crate) fn shut_down(&self) {
        self.served.iter().for_each(|served| served.handler.shut_down());
    }

    pub(crate) fn require_fit_in_lambda(&self) -> Result<(), Error> {
        self.config.require_fit_in_lambda().or_else(|problem| refuse(&[problem]))
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        self.shut_down();
    }
}
