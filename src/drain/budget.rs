//! The rule for when a poll may start. Pure: the caller brings the time.

use std::time::Duration;

use tokio::time::Instant;

use super::rate::Rate;
use crate::config::{Config, POLL_SECONDS, PollMode, RESERVE_SECONDS, TASK_SECONDS, TASKS_PER_SECOND};
use crate::model::{Error, ErrorKind};
use crate::service::CALL_TIMEOUT;

/// The service holds a poll for 60 s, and asks clients to wait for 65.
pub(super) const POLL_TIMEOUT: Duration = Duration::from_secs(65);

#[derive(Clone, Copy)]
pub(crate) struct Budget<'a> {
    config: &'a Config,
    deadline: Option<Instant>,
    last_poll: Option<Instant>,
    rate_wait: Duration,
}

impl<'a> Budget<'a> {
    pub(crate) fn new(config: &'a Config, deadline: Option<Instant>, last_poll: Option<Instant>) -> Self {
        Self { config, deadline, last_poll, rate_wait: Rate::new(config.tasks_per_second).longest_wait() }
    }

    fn longest_poll(self) -> Duration {
        if self.config.poll_mode == PollMode::HangUp { self.config.poll_time } else { POLL_TIMEOUT }
    }

    /// What a task needs from the moment that it is received.
    fn after_receipt(self) -> Duration {
        self.rate_wait + self.config.task_time + self.config.reserve
    }

    fn time_left(self, now: Instant) -> Duration {
        self.deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(now))
    }

    pub(super) fn allows_poll(self, now: Instant) -> bool {
        self.time_left(now) >= self.longest_poll() + self.after_receipt() && self.last_poll.is_none_or(|at| now <= at)
    }

    /// How long a call before the drain may take, so that a poll can still follow it.
    pub(crate) fn call_timeout(self, now: Instant) -> Duration {
        let spare = self.time_left(now).saturating_sub(self.longest_poll() + self.after_receipt());
        CALL_TIMEOUT.min(spare / 2)
    }

    /// The last moment at which a task may be received. Only `hang-up` has polls open by then.
    pub(super) fn last_receipt(self) -> Option<Instant> {
        self.deadline.map(|deadline| deadline - self.after_receipt())
    }

    pub(crate) fn require_one_poll(self, now: Instant) -> Result<(), Error> {
        if self.allows_poll(now) {
            return Ok(());
        }
        let [left, poll, wait, task, reserve, sum] = [
            self.time_left(now),
            self.longest_poll(),
            self.rate_wait,
            self.config.task_time,
            self.config.reserve,
            self.longest_poll() + self.after_receipt(),
        ]
        .map(|span| span.as_millis() as f64 / 1000.0);
        let poll_name = if self.config.poll_mode == PollMode::HangUp { POLL_SECONDS } else { "the longest poll" };
        let wait = if wait > 0.0 { format!(" + {wait} s (waiting on {TASKS_PER_SECOND})") } else { String::new() };
        let message = format!(
            "the invocation has {left} s left, and one poll needs {sum} s: {poll} s ({poll_name}){wait} \
             + {task} s ({TASK_SECONDS}) + {reserve} s ({RESERVE_SECONDS}). Raise the function's \
             timeout well above {sum} s (Lambda bills only the time used), or lower {TASK_SECONDS}"
        );
        Err(Error::new(ErrorKind::TimeoutTooShort, message))
    }
}
