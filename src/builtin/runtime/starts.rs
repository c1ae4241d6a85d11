//! How long a process may take to start, and when another may be started after one has failed to.

use std::time::Duration;

use tokio::time::Instant;

/// Twice what Lambda gives an init, and less than a holder waits for its handler before it makes way.
const FIRST_TIMEOUT: Duration = Duration::from_secs(20);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(160);
const FIRST_WAIT: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub(super) struct Starts {
    timeout: Duration,
    wait: Duration,
    not_before: Option<Instant>,
}

impl Default for Starts {
    fn default() -> Self {
        Self { timeout: FIRST_TIMEOUT, wait: FIRST_WAIT, not_before: None }
    }
}

impl Starts {
    pub(super) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// It may only have been slow, so every later start gets longer.
    pub(super) fn timed_out(&mut self) {
        self.timeout = (self.timeout * 2).min(LONGEST_TIMEOUT);
    }

    /// Gives the wait before the next start.
    pub(super) fn failed(&mut self, now: Instant) -> Duration {
        let wait = self.wait;
        self.not_before = Some(now + wait);
        self.wait = (wait * 2).min(LONGEST_WAIT);
        wait
    }

    pub(super) fn succeeded(&mut self) {
        self.wait = FIRST_WAIT;
    }

    pub(super) fn is_waiting(&self, now: Instant) -> bool {
        self.not_before.is_some_and(|at| now < at)
    }
}
