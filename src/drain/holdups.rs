//! Why an activity claims no task: told to the log when that changes, and kept for `status`.

use std::time::Duration;

use tokio::time::Instant;
use tracing::info;

use crate::admission::Reason;
use crate::lease::Holdup;
use crate::model::{Error, cut};

/// A busy worker is held up between any two tasks. That is worth telling once it has been held up this much longer
/// than it has polled.
const SHORTEST_TOLD: Duration = Duration::from_secs(1);
/// A limit that does its job comes back again and again, so each is logged at most this often.
const LIMIT_LOG_INTERVAL: Duration = Duration::from_secs(60);
/// Each change costs a write, so the table hears of one at most this often.
const STORE_INTERVAL: Duration = Duration::from_secs(20);
const MAX_STORED_BYTES: usize = 500;

pub(super) struct Holdups {
    activity: String,
    /// What last kept every poll from opening, and whether it still does.
    reason: Option<Reason>,
    is_held: bool,
    /// The time held less the time polling, as of `last_look`. It stays within twice what is worth telling.
    held_for: Duration,
    last_look: Instant,
    logged: Option<Reason>,
    limits_logged: Vec<(Reason, Instant)>,
    stored: Option<Holdup>,
    next_store: Instant,
}

impl Holdups {
    pub(super) fn new(activity: &str, now: Instant) -> Self {
        Self {
            activity: activity.to_owned(),
            reason: None,
            is_held: false,
            held_for: Duration::ZERO,
            last_look: now,
            logged: None,
            limits_logged: Vec::new(),
            stored: None,
            next_store: now,
        }
    }

    fn look(&mut self, is_held: bool, now: Instant) {
        let passed = now - std::mem::replace(&mut self.last_look, now);
        self.held_for = match std::mem::replace(&mut self.is_held, is_held) {
            true => (self.held_for + passed).min(SHORTEST_TOLD * 2),
            false => self.held_for.saturating_sub(passed),
        };
    }

    /// A poll is open.
    pub(super) fn clear(&mut self, now: Instant) {
        self.look(false, now);
        if self.logged.take_if(|reason| !reason.is_a_limit()).is_some() {
            info!(activity = self.activity, "the worker is taking tasks again");
        }
        if self.held_for.is_zero() || self.reason.is_some_and(|reason| !reason.is_a_limit()) {
            self.held_for = Duration::ZERO;
            self.logged = None;
            if self.stored.is_some() && self.next_store <= now {
                self.store(None, now);
            }
        }
    }

    /// No poll is open, for this reason. Says whether it is time to `tell` it.
    pub(super) fn note(&mut self, reason: Reason, now: Instant) -> bool {
        self.look(true, now);
        if self.reason.replace(reason).is_some_and(|last| last != reason && !(last.is_a_limit() && reason.is_a_limit()))
        {
            self.held_for = Duration::ZERO;
        }
        self.held_for >= SHORTEST_TOLD && (self.is_due_a_line(reason, now) || self.next_store <= now)
    }

    /// The words for a reason may change while it stays the same.
    pub(super) fn tell(&mut self, reason: Reason, detail: String, now: Instant) {
        self.log(reason, &detail, now);
        if self.next_store <= now {
            self.store(Some(Holdup { reason: reason.name().to_owned(), detail }), now);
        }
    }

    /// While it is held up.
    pub(super) fn next_look(&self, now: Instant) -> Instant {
        if self.held_for < SHORTEST_TOLD { now + SHORTEST_TOLD - self.held_for } else { self.next_store }
    }

    /// The error stays in the item when the lease is freed, since it is why nobody holds that.
    pub(super) fn stopped_by(&mut self, error: &Error, now: Instant) {
        if self.stored.as_ref().is_none_or(|stored| stored.reason != Holdup::ERROR) {
            let detail = cut(&error.to_string(), MAX_STORED_BYTES).to_owned();
            self.store(Some(Holdup { reason: Holdup::ERROR.to_owned(), detail }), now);
        }
    }

    /// What keeps every poll from opening.
    pub(super) fn current(&self) -> Option<Reason> {
        self.reason.filter(|_| self.is_held)
    }

    /// What the item should say.
    pub(super) fn stored(&self) -> Option<&Holdup> {
        self.stored.as_ref()
    }

    fn store(&mut self, holdup: Option<Holdup>, now: Instant) {
        self.stored = holdup;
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
