//! How many polls one activity has open, and what their replies say. Pure: the caller brings the time.

use std::time::Duration;

use tokio::time::Instant;

use crate::service::{Outage, ServiceError};

/// A task that comes back this quickly was waiting, or the queue fills about as fast as it is polled.
const PROMPT: Duration = Duration::from_secs(1);
/// A backlog is more prompt tasks in a row than this. One poller clears a shorter queue in a
/// fraction of a second, and each further poller costs a release.
const SHORT_QUEUE: u32 = 4;
/// The service may answer "nothing" early; this keeps that from becoming a hot loop.
const SHORTEST_EMPTY_POLL: Duration = Duration::from_millis(250);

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
    /// Whether a poll has had to wait since the last task that could start, so that no backlog is hiding one.
    has_seen_end_of_queue: bool,
}

impl Pollers {
    pub(super) fn new(min: usize, max: usize, now: Instant) -> Self {
        Self {
            min,
            max,
            target: min,
            prompt_tasks: 0,
            open: Vec::new(),
            not_before: now,
            listening_since: None,
            outage: None,
            has_had_reply: false,
            has_seen_end_of_queue: false,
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

    /// Such tasks come back again and again. Once the worker has seen past them, they don't keep it from being idle.
    pub(super) fn got_task_that_cannot_start(&mut self, began: Instant, now: Instant) {
        let (has_seen_end_of_queue, listening_since) =
            (self.has_seen_end_of_queue || now - began > PROMPT, self.listening_since);
        self.got_task(began, now);
        if has_seen_end_of_queue {
            self.has_seen_end_of_queue = true;
            self.listening_since = listening_since;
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

    pub(super) fn got_error(&mut self, began: Instant, now: Instant, error: ServiceError) -> &mut Outage {
        self.closed(began);
        self.listen_through_open_polls();
        self.shrink();
        let outage = Outage::note(&mut self.outage, error, now);
        self.not_before = now + outage.pause();
        outage
    }

    pub(super) fn closed(&mut self, began: Instant) {
        if let Some(index) = self.open.iter().position(|open| *open == began) {
            self.open.remove(index);
        }
    }

    pub(super) fn forget_listening(&mut self) {
        self.listening_since = None;
    }

    /// A poll may have stayed open through a pause.
    pub(super) fn resume_listening(&mut self, now: Instant) {
        self.listening_since = self.listening_since.or(self.open.first().map(|_| now));
    }

    /// Forgets the polls that have ended, where no poll follows them at once.
    pub(super) fn listen_through_open_polls(&mut self) {
        self.listening_since = self.open.first().copied();
        self.has_seen_end_of_queue = false;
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Opens every poll that is wanted, and says how many are then open.
    fn fill(pollers: &mut Pollers, now: Instant) -> usize {
        while pollers.next_wanted().is_some() {
            pollers.opened(now);
        }
        pollers.open()
    }

    #[test]
    fn prompt_tasks_add_polls_up_to_the_maximum_and_a_slow_one_removes_one() {
        let now = Instant::now();
        let mut pollers = Pollers::new(1, 3, now);
        let open = [(); 8].map(|()| {
            let open = fill(&mut pollers, now);
            pollers.got_task(now, now);
            open
        });
        assert_eq!(open, [1, 1, 1, 1, 1, 2, 3, 3]);
        pollers.got_task(now, now + PROMPT * 2);
        assert_eq!(fill(&mut pollers, now), 2);
    }

    #[test]
    fn an_outage_is_probed_by_one_poll_and_is_no_listening() {
        let now = Instant::now();
        let mut pollers = Pollers::new(4, 4, now);
        pollers.opened(now);
        pollers.got_error(now, now, ServiceError::no_reply("reset"));
        assert!(
            pollers.next_wanted() > Some(now) && pollers.listening_since().is_none() && pollers.only_error().is_some()
        );
        assert_eq!(fill(&mut pollers, now), 1);
        pollers.got_nothing(now);
        assert_eq!((fill(&mut pollers, now), pollers.only_error().is_some()), (4, false));
    }
}
