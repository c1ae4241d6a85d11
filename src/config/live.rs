//! The policies of one invocation, which change as the machines' definitions are read.
//!
//! An idle invocation reads nothing. A task asks for a reading as it arrives, if one is due, and runs meanwhile. Only
//! its failure has to wait, since the policy says how that is reported.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::time::{Instant, timeout_at};

use super::Policy;

/// How long a failure waits for the definitions to be read, counted from the first task. The first value applies if an
/// older reading exists. The second applies if none does, and is long enough to survive one lost request.
const MAX_WAITS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(8)];

pub(crate) struct LivePolicies {
    current: Mutex<Policies>,
    /// A `watch` channel would wake the waiting failures in a random order, and the breaker goes by their order.
    changed: Notify,
    wanted: Notify,
    may_be_stale: AtomicBool,
    expects_tasks: Notify,
    first_wanted: Mutex<Option<Instant>>,
    /// Locked while this invocation is reading the definitions.
    reading: tokio::sync::Mutex<()>,
}

pub(crate) struct Policies {
    /// In the order of the activities.
    pub(crate) each: Vec<Arc<Policy>>,
    /// When the definitions are to be read again. Never, if no machine is watched.
    pub(crate) due: Option<Instant>,
    /// Whether they have been up to date at any moment of this invocation.
    pub(crate) is_settled: bool,
}

impl LivePolicies {
    pub(crate) fn new(policies: Policies) -> Arc<Self> {
        Arc::new(Self {
            current: Mutex::new(policies),
            changed: Notify::new(),
            wanted: Notify::new(),
            may_be_stale: AtomicBool::new(false),
            expects_tasks: Notify::new(),
            first_wanted: Mutex::new(None),
            reading: tokio::sync::Mutex::new(()),
        })
    }

    pub(crate) fn of(self: &Arc<Self>, activity: usize) -> LivePolicy {
        LivePolicy { all: self.clone(), activity }
    }

    /// For an invocation's drain, after its sweep. It may find that the policies are not settled after all.
    pub(crate) fn begin_again(&self, policies: Policies) {
        *self.current.lock() = policies;
        *self.first_wanted.lock() = None;
        self.changed.notify_waiters();
    }

    pub(crate) fn set(&self, policies: Policies) {
        let mut current = self.current.lock();
        *current = Policies { is_settled: current.is_settled || policies.is_settled, ..policies };
        self.changed.notify_waiters();
    }

    pub(crate) fn is_due(&self) -> bool {
        self.current.lock().due.is_some_and(|due| due <= Instant::now())
    }

    /// The drain is taking a lease, so what the table has kept is worth having before the first task.
    pub(crate) fn expect_tasks(&self) {
        self.expects_tasks.notify_one();
    }

    pub(crate) async fn until_tasks_are_expected(&self) {
        self.expects_tasks.notified().await;
    }

    pub(crate) async fn while_reading(&self, reading: impl Future<Output = ()>) {
        let _is_reading = self.reading.lock().await;
        reading.await;
    }

    pub(crate) async fn until_not_reading(&self) {
        drop(self.reading.lock().await);
    }

    /// Whether a task has timed out since the last call.
    pub(crate) fn take_doubt(&self) -> bool {
        self.may_be_stale.swap(false, Ordering::Relaxed)
    }

    /// Completes when a task has found that a reading is due.
    pub(crate) async fn until_wanted(&self) {
        self.wanted.notified().await;
    }
}

/// A handle to the current policy of one activity. Cheap to clone.
#[derive(Clone)]
pub(crate) struct LivePolicy {
    all: Arc<LivePolicies>,
    activity: usize,
}

impl LivePolicy {
    #[cfg(feature = "stand-in")]
    pub(crate) fn fixed(policy: Policy) -> Self {
        LivePolicies::new(Policies { each: vec![Arc::new(policy)], due: None, is_settled: true }).of(0)
    }

    pub(crate) fn get(&self) -> Arc<Policy> {
        self.all.current.lock().each[self.activity].clone()
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.all.current.lock().is_settled
    }

    /// Returns when it was first asked for in this invocation, if a reading is due.
    pub(crate) fn ask_for_reading(&self) -> Option<Instant> {
        self.all.is_due().then(|| {
            self.all.wanted.notify_one();
            *self.all.first_wanted.lock().get_or_insert_with(Instant::now)
        })
    }

    /// Step Functions has closed a task, perhaps under a timeout that is newer than the last reading.
    pub(crate) fn doubt(&self) {
        let has_machines = self.all.current.lock().due.is_some();
        if has_machines {
            self.all.may_be_stale.store(true, Ordering::Relaxed);
            self.all.wanted.notify_one();
        }
    }

    pub(crate) fn next_change(&self) -> Notified<'_> {
        self.all.changed.notified()
    }

    async fn until_settled(&self) {
        loop {
            let changed = self.next_change();
            if self.is_settled() {
                return;
            }
            changed.await;
        }
    }

    /// The policy for a result, after a short wait for it that ends by `latest`.
    pub(crate) async fn settled(&self, latest: Option<Instant>) -> Arc<Policy> {
        if let Some(since) = self.ask_for_reading().filter(|_| !self.is_settled()) {
            for max_wait in MAX_WAITS {
                let end = latest.map_or(since + max_wait, |latest| latest.min(since + max_wait));
                if timeout_at(end, self.until_settled()).await.is_ok() || self.get().is_known {
                    break;
                }
            }
        }
        self.get()
    }
}
