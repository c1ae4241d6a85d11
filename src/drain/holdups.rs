//! Why an activity claims no task: told to the log when that changes, and kept for `status`.

use std::time::Duration;

use tokio::time::Instant;
use tracing::info;

use crate::admission::Reason;
use crate::lease::Holdup;
use crate::model::{Error, cut};

/// A busy worker is held up between any two tasks. Only a holdup that lasts this long is worth telling.
const SHORTEST_TOLD: Duration = Duration::from_secs(1);
/// A limit that does its job comes back again and again, so each is logged at most this often.
const LIMIT_LOG_INTERVAL: Duration = Duration::from_secs(60);
/// Each change costs a write, so the table hears of one at most this often.
const STORE_INTERVAL: Duration = Duration::from_secs(20);
const MAX_STORED_BYTES: usize = 500;

pub(super) struct Holdups {
    activity: String,
    /// What has kept every poll from opening, and since when.
    current: Option<(Reason, Instant)>,
    logged: Option<Reason>,
    limits_logged: Vec<(Reason, Instant)>,
    stored: Option<Holdup>,
    next_store: Instant,
}

impl Holdups {
    pub(super) fn new(activity: &str, now: Instant) -> Self {
        let activity = activity.to_owned();
        Self { activity, current: None, logged: None, limits_logged: Vec::new(), stored: None, next_store: now }
    }

    /// A poll is open.
    pub(super) fn clear(&mut self, now: Instant) {
        self.current = None;
        if self.logged.take_if(|reason| !reason.is_a_limit()).is_some() {
            info!(activity = self.activity, "tasks are claimed again");
        }
        if self.stored.is_some() && self.next_store <= now {
            self.store(None, now);
        }
    }

    /// No poll is open, for this reason. Says when to look again. `explain` puts the reason in words.
    pub(super) fn note(&mut self, reason: Reason, explain: impl Fn() -> String, now: Instant) -> Option<Instant> {
        let since = match self.current {
            Some((current, since)) if current == reason => since,
            _ => self.current.insert((reason, now)).1,
        };
        // A limit that is in the log and the table already needs no timer for each task.
        let is_stored = self.stored.as_ref().is_some_and(|stored| stored.reason == reason.name());
        if is_stored && self.logged == Some(reason) {
            return None;
        }
        if now < since + SHORTEST_TOLD {
            return Some(since + SHORTEST_TOLD);
        }
        self.log(reason, &explain, now);
        if is_stored {
            return None;
        }
        if now < self.next_store {
            return Some(self.next_store);
        }
        self.store(Some(Holdup { reason: reason.name().to_owned(), detail: explain() }), now);
        None
    }

    /// The drain ends while it is held up, however briefly.
    pub(super) fn finish(&mut self, reason: Reason, explain: impl Fn() -> String, now: Instant) {
        self.log(reason, &explain, now);
    }

    /// The error stays in the item when the lease is freed, since it is why nobody holds that.
    pub(super) fn stopped_by(&mut self, error: &Error, now: Instant) {
        if self.stored.as_ref().is_none_or(|stored| stored.reason != Holdup::ERROR) {
            let detail = cut(&error.to_string(), MAX_STORED_BYTES).to_owned();
            self.store(Some(Holdup { reason: Holdup::ERROR.to_owned(), detail }), now);
        }
    }

    /// What the item should say.
    pub(super) fn stored(&self) -> Option<&Holdup> {
        self.stored.as_ref()
    }

    fn store(&mut self, holdup: Option<Holdup>, now: Instant) {
        self.stored = holdup;
        self.next_store = now + STORE_INTERVAL;
    }

    fn log(&mut self, reason: Reason, explain: &impl Fn() -> String, now: Instant) {
        if self.logged == Some(reason) {
            return;
        }
        if reason.is_a_limit() {
            self.limits_logged.retain(|(_, at)| now - *at < LIMIT_LOG_INTERVAL);
            if self.limits_logged.iter().any(|(logged, _)| *logged == reason) {
                return;
            }
            self.limits_logged.push((reason, now));
        }
        self.logged = Some(reason);
        info!(activity = self.activity, reason = reason.name(), "no task is claimed: {}", explain());
    }
}
