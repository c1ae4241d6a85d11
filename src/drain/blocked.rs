//! Why an activity takes no tasks. The reason is logged when it changes, and kept for `status`.

use std::time::Duration;

use tokio::time::Instant;
use tracing::info;

use crate::admission::Reason;
use crate::lease::BlockedReason;
use crate::model::{Error, cut};

/// A busy worker is blocked between any two tasks. That is worth reporting once it has been blocked this much longer
/// than it has polled.
const SHORTEST_REPORTED: Duration = Duration::from_secs(1);
/// A limit that does its job comes back again and again, so each is logged at most this often.
const LIMIT_LOG_INTERVAL: Duration = Duration::from_secs(60);
/// Each change costs a write, so the table gets one at most this often.
const STORE_INTERVAL: Duration = Duration::from_secs(20);
const MAX_STORED_BYTES: usize = 500;

/// The latest limit that was met, if it lasts until a known time. It is remembered because freeing the lease hides
/// it: admission then says only `not_holder`.
pub(super) struct LongWait {
    pub(super) reason: Reason,
    pub(super) until: Instant,
    pub(super) explanation: Option<String>,
}

pub(super) struct BlockedLog {
    activity: String,
    /// What last kept every poll from opening, and whether it still does.
    reason: Option<Reason>,
    is_blocked: bool,
    /// The time blocked less the time polling, as of `last_look`. It stays within twice what is worth reporting.
    blocked_for: Duration,
    last_look: Instant,
    logged: Option<Reason>,
    limits_logged: Vec<(Reason, Instant)>,
    stored: Option<BlockedReason>,
    next_store: Instant,
}

impl BlockedLog {
    pub(super) fn new(activity: &str, now: Instant) -> Self {
        Self {
            activity: activity.to_owned(),
            reason: None,
            is_blocked: false,
            blocked_for: Duration::ZERO,
            last_look: now,
            logged: None,
            limits_logged: Vec::new(),
            stored: None,
            next_store: now,
        }
    }

    fn look(&mut self, is_blocked: bool, now: Instant) {
        let passed = now - std::mem::replace(&mut self.last_look, now);
        self.blocked_for = match std::mem::replace(&mut self.is_blocked, is_blocked) {
            true => (self.blocked_for + passed).min(SHORTEST_REPORTED * 2),
            false => self.blocked_for.saturating_sub(passed),
        };
    }

    /// A poll is open.
    pub(super) fn clear(&mut self, now: Instant) {
        self.look(false, now);
        if self.logged.take_if(|reason| !reason.is_a_limit()).is_some() {
            info!(activity = self.activity, "the worker is taking tasks again");
        }
        if self.blocked_for.is_zero() || self.reason.is_some_and(|reason| !reason.is_a_limit()) {
            self.blocked_for = Duration::ZERO;
            self.logged = None;
            if self.stored.is_some() && self.next_store <= now {
                self.store(None, now);
            }
        }
    }

    /// No poll is open, for this reason. Says whether it is time to `report` it.
    pub(super) fn note(&mut self, reason: Reason, now: Instant) -> bool {
        self.look(true, now);
        if self.reason.replace(reason).is_some_and(|last| last != reason && !(last.is_a_limit() && reason.is_a_limit()))
        {
            self.blocked_for = Duration::ZERO;
        }
        self.blocked_for >= SHORTEST_REPORTED && (self.is_due_a_line(reason, now) || self.next_store <= now)
    }

    /// The words for a reason may change while it stays the same.
    pub(super) fn report(&mut self, reason: Reason, detail: String, now: Instant) {
        self.log(reason, &detail, now);
        if self.next_store <= now {
            self.store(Some(BlockedReason { reason: reason.name().to_owned(), detail }), now);
        }
    }

    /// While it is blocked.
    pub(super) fn next_look(&self, now: Instant) -> Instant {
        if self.blocked_for < SHORTEST_REPORTED { now + SHORTEST_REPORTED - self.blocked_for } else { self.next_store }
    }

    /// The error stays in the item when the lease is freed, since it is why nobody holds that.
    pub(super) fn stopped_by(&mut self, error: &Error, now: Instant) {
        if self.stored.as_ref().is_none_or(|stored| stored.reason != BlockedReason::ERROR) {
            let detail = cut(&error.to_string(), MAX_STORED_BYTES).to_owned();
            self.store(Some(BlockedReason { reason: BlockedReason::ERROR.to_owned(), detail }), now);
        }
    }

    /// What keeps every poll from opening.
    pub(super) fn current(&self) -> Option<Reason> {
        self.reason.filter(|_| self.is_blocked)
    }

    /// What the item should say.
    pub(super) fn stored(&self) -> Option<&BlockedReason> {
        self.stored.as_ref()
    }

    fn store(&mut self, reason: Option<BlockedReason>, now: Instant) {
        self.stored = reason;
        self.next_store = now + STORE_INTERVAL;
    }

    fn is_due_a_line(&self, reason: Reason, now: Instant) -> bool {
        let is_recent = |(logged, at): &(Reason, Instant)| *logged == reason && now - *at < LIMIT_LOG_INTERVAL;
        self.logged != Some(reason) && !self.limits_logged.iter().any(is_recent)
    }

    pub(super) fn log(&mut self, reason: Reason, detail: &str, now: Instant) {
        if !self.is_due_a_line(reason, now) {
            return;
        }
        self.limits_logged.retain(|(logged, _)| *logged != reason);
        self.limits_logged.extend(reason.is_a_limit().then_some((reason, now)));
        self.logged = Some(reason);
        info!(activity = self.activity, reason = reason.name(), "the worker is not taking tasks: {detail}");
    }
}
