//! One activity's share of a drain: its slots, and the calls that it starts.

use std::future::{Future, pending};
use std::sync::Arc;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::DrainOptions;
use super::budget::POLL_TIMEOUT;
use super::pollers::Pollers;
use super::rate::{Rate, RateLimiter};
use super::release::{self, Rounds};
use crate::config::{Config, PollMode};
use crate::model::{Arn, Error};
use crate::service::{CALL_TIMEOUT, ServiceError, Task, within};
use crate::task::{Ended, TaskRunner};
use crate::telemetry::Metrics;

/// What a piece of background work comes back with.
pub(super) enum Event {
    Polled { began: Instant, reply: Result<Option<Task>, ServiceError> },
    HungUp { began: Instant },
    TaskEnded(Ended),
    ReleaseStarted(Result<(), ServiceError>),
    MarkerAnswered(Result<(), Error>),
}

pub(super) struct ActivityState {
    pub(super) runner: Arc<TaskRunner>,
    pub(super) pollers: Pollers,
    pub(super) rounds: Rounds,
    pub(super) rate: RateLimiter,
    pub(super) metrics: Metrics,
    pub(super) in_hand: usize,
    /// How many more tasks the event's `max_tasks` allows.
    allowance: u64,
    slots: usize,
    release_machine: Option<Arn>,
    /// Only `hang-up` has one: in the other modes nothing can end a poll early.
    hang_up: Option<CancellationToken>,
}

impl ActivityState {
    pub(super) fn new(config: &Config, index: usize, runner: TaskRunner, options: &DrainOptions, now: Instant) -> Self {
        let output = config.metrics_namespace.clone().map(|namespace| (namespace, options.metrics.clone()));
        Self {
            metrics: Metrics::new(output, runner.activity.clone()),
            runner: Arc::new(runner),
            pollers: Pollers::new(config, now),
            rounds: Rounds::default(),
            rate: RateLimiter::new(Rate::new(config.tasks_per_second), now),
            in_hand: 0,
            allowance: options.max_tasks,
            slots: config.concurrency,
            release_machine: (config.poll_mode == PollMode::Release).then(|| config.release_machines[index].clone()),
            hang_up: (config.poll_mode == PollMode::HangUp).then(CancellationToken::new),
        }
    }

    pub(super) fn reached_max_tasks(&self) -> bool {
        self.allowance == 0
    }

    /// When another poll may start, the budget aside. Polls can't be taken back, so each open one
    /// holds a slot, and a share of `max_tasks` and of the rate.
    pub(super) fn next_poll(&self) -> Option<Instant> {
        let open = self.pollers.open();
        let has_room = self.in_hand + open < self.slots && (open as u64) < self.allowance;
        Some(self.pollers.next_wanted().filter(|_| has_room)?.max(self.rate.next_poll(open)?))
    }

    pub(super) fn poll(&mut self, now: Instant, worker: Arc<str>) -> impl Future<Output = Event> + use<> {
        self.pollers.opened(now);
        let (runner, hang_up) = (self.runner.clone(), self.hang_up.clone());
        async move {
            let hung_up = async {
                match &hang_up {
                    Some(signal) => signal.cancelled().await,
                    None => pending().await,
                }
            };
            // Dropping the poll is not safe. It is what `hang-up` mode opts into.
            tokio::select! {
                biased;
                reply = within(POLL_TIMEOUT, runner.service.poll(&runner.activity, &worker)) => {
                    Event::Polled { began: now, reply }
                }
                () = hung_up => Event::HungUp { began: now },
            }
        }
    }

    pub(super) fn take(&mut self, task: Task, now: Instant) -> impl Future<Output = Event> + use<> {
        self.in_hand += 1;
        self.allowance -= 1;
        let ending = crate::task::take(self.runner.clone(), task, self.rate.book(now));
        async move { Event::TaskEnded(ending.await) }
    }

    pub(super) fn answer_marker(&self, marker: Task) -> impl Future<Output = Event> + use<> {
        let runner = self.runner.clone();
        async move { Event::MarkerAnswered(release::answer(&runner, &marker.token).await) }
    }

    /// When the open polls are due a round of markers, if the mode has them.
    pub(super) fn next_release(&self, now: Instant) -> Option<Instant> {
        self.rounds.due(now).filter(|_| self.release_machine.is_some() && self.pollers.open() > 0)
    }

    /// Starts one execution of the release machine for each open poll.
    pub(super) fn release(&mut self, now: Instant) -> Vec<impl Future<Output = Event> + use<>> {
        let markers = self.pollers.open();
        self.rounds.begin(markers);
        let timeout = self.runner.deadlines.io_end(now).map_or(CALL_TIMEOUT, |end| CALL_TIMEOUT.min(end - now));
        let start = |machine: &Arn| {
            let (runner, machine) = (self.runner.clone(), machine.clone());
            async move {
                let input = release::marker(&runner.activity).to_string();
                Event::ReleaseStarted(within(timeout, runner.service.start_execution(&machine, None, &input)).await)
            }
        };
        self.release_machine.iter().cycle().take(markers).map(start).collect()
    }

    /// Closes the open polls, if the mode allows it.
    pub(super) fn hang_up(&mut self) {
        if let Some(signal) = &mut self.hang_up {
            std::mem::take(signal).cancel();
        }
    }
}
