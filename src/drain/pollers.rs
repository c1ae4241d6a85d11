//! How many polls one activity has open, and what their replies say. Pure: the caller brings the time.

use std::time::Duration;

use tokio::time::Instant;

use crate::config::Config;
use crate::service::{Backoff, ServiceError};

/// A task that comes back this quickly was waiting, or the queue fills about as fast as it is polled.
const PROMPT: Duration = Duration::from_secs(1);
/// A backlog is more prompt tasks in a row than this. One poller clears a shorter queue in a
/// fraction of a second, and each further poller costs a release.
const SHORT_QUEUE: u32 = 4;
/// The service may answer "nothing" early; this keeps that from becoming a hot loop.
const SHORTEST_EMPTY_POLL: Duration = Duration::from_millis(250);
const LONGEST_OUTAGE: Duration = Duration::from_secs(30);

/// Polls have met only errors since some moment.
struct Outage {
    since: Instant,
    backoff: Backoff,
    error: ServiceError,
}

pub(super) struct Pollers {
    min: usize,
    max: usize,
    target: usize,
    prompt_tasks: u32,
    /// When each open poll began, oldest first.
    open: Vec<Instant>,
    not_before: Instant,
    /// Since when healthy polls have followed each other without a gap.
    listening_since: Option<Instant>,
    outage: Option<Outage>,
    has_had_reply: bool,
}

impl Pollers {
    pub(super) fn new(config: &Config, now: Instant) -> Self {
        Self {
            min: config.min_pollers,
            max: config.max_pollers,
            target: config.min_pollers,
            prompt_tasks: 0,
            open: Vec::new(),
            not_before: now,
            listening_since: None,
            outage: None,
            has_had_reply: false,
        }
    }

    pub(super) fn open(&self) -> usize {
        self.open.len()
    }

    pub(super) fn listening_since(&self) -> Option<Instant> {
        self.listening_since
    }

    /// When one more poll is wanted, if at all. An outage is probed with a single poll.
    pub(super) fn next_wanted(&self) -> Option<Instant> {
        let wanted = if self.outage.is_some() { 1 } else { self.target };
        (self.open() < wanted).then_some(self.not_before)
    }

    pub(super) fn opened(&mut self, now: Instant) {
        self.open.push(now);
        self.listening_since.get_or_insert(now);
    }

    pub(super) fn got_task(&mut self, began: Instant, now: Instant) {
        self.got_reply(began);
        self.listen_through_open_polls();
        if now - began > PROMPT {
            return self.shrink();
        }
        self.prompt_tasks = self.prompt_tasks.saturating_add(1);
        if self.prompt_tasks > SHORT_QUEUE {
            self.target = (self.target + 1).min(self.max);
        }
    }

    pub(super) fn got_nothing(&mut self, began: Instant) {
        self.got_reply(began);
        self.shrink();
        self.not_before = self.not_before.max(began + SHORTEST_EMPTY_POLL);
    }

    /// A reply as such, like a marker, says that the service is well and nothing about the queue.
    pub(super) fn got_reply(&mut self, began: Instant) {
        self.closed(began);
        self.outage = None;
        self.has_had_reply = true;
    }

    /// Says whether this error is the first of an outage.
    pub(super) fn got_error(&mut self, began: Instant, now: Instant, error: ServiceError) -> bool {
        self.closed(began);
        self.listen_through_open_polls();
        self.shrink();
        let first = self.outage.is_none();
        let (since, mut backoff) = self.outage.take().map_or((now, Backoff::new()), |old| (old.since, old.backoff));
        self.not_before = now + backoff.pause();
        self.outage = Some(Outage { since, backoff, error });
        first
    }

    pub(super) fn closed(&mut self, began: Instant) {
        if let Some(index) = self.open.iter().position(|open| *open == began) {
            self.open.remove(index);
        }
    }

    /// Forgets the polls that have ended, where no poll follows them at once.
    pub(super) fn listen_through_open_polls(&mut self) {
        self.listening_since = self.open.first().copied();
    }

    /// The latest error, if polls have met nothing else for too long.
    pub(super) fn lasting_outage(&self, now: Instant) -> Option<&ServiceError> {
        let outage = self.outage.as_ref()?;
        (self.open.is_empty() && now - outage.since >= LONGEST_OUTAGE).then_some(&outage.error)
    }

    /// The latest error, if no poll has ever met anything else.
    pub(super) fn only_error(&self) -> Option<&ServiceError> {
        self.outage.as_ref().filter(|_| !self.has_had_reply).map(|outage| &outage.error)
    }

    fn shrink(&mut self) {
        self.prompt_tasks = 0;
        self.target = (self.target - 1).max(self.min);
    }
}
