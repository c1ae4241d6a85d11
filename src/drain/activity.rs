//! One activity's share of a drain, and what it does next.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::{error, warn};

use super::Shared;
use super::budget::Budget;
use super::faults::Faults;
use super::pause::Pressure;
use super::pollers::Pollers;
use super::rate::{Rate, SharedLimiter};
use super::release::{self, Rounds};
use super::sharing::Sharing;
use super::work::{self, Event};
use crate::config::{ActivitySpec, PollMode};
use crate::handler::{Handler, Scope};
use crate::lease::BackPressure;
use crate::model::{Deadlines, Error, Stopped, Summary};
use crate::task::{Hooks, TaskRunner};
use crate::telemetry::Metrics;

/// A handler that has no room is asked again after this long.
const ROOM_INTERVAL: Duration = Duration::from_millis(50);
const MAX_START_TIME: Duration = Duration::from_secs(120);
/// How often a drain that goes on says that one of its activities has stopped.
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);

/// An activity with its handler, and what is remembered of it from one drain to the next.
#[derive(Clone)]
pub(crate) struct Served {
    pub(crate) spec: Arc<ActivitySpec>,
    pub(crate) handler: Arc<dyn Handler>,
    hooks: Hooks,
    refused_in_a_row: Arc<AtomicU32>,
    /// Used only without a table.
    back_pressure: Arc<Mutex<BackPressure>>,
}

impl Served {
    pub(crate) fn new(spec: ActivitySpec, handler: Arc<dyn Handler>, hooks: Hooks) -> Self {
        Self { spec: Arc::new(spec), handler, hooks, refused_in_a_row: Arc::default(), back_pressure: Arc::default() }
    }
}

#[derive(PartialEq)]
pub(super) enum Readiness {
    NotStarted,
    Starting,
    Ready,
}

pub(super) struct ActivityState {
    pub(super) index: usize,
    pub(super) spec: Arc<ActivitySpec>,
    pub(super) runner: Arc<TaskRunner>,
    pub(super) readiness: Readiness,
    pub(super) budget: Budget,
    pub(super) pollers: Pollers,
    pub(super) rounds: Rounds,
    pub(super) rate: SharedLimiter,
    pub(super) sharing: Option<Sharing>,
    pub(super) pressure: Pressure,
    pub(super) faults: Faults,
    pub(super) metrics: Metrics,
    pub(super) summary: Summary,
    pub(super) in_hand: usize,
    pub(super) blocked_handlers: usize,
    hang_up: Option<CancellationToken>,
    next_reminder: Instant,
}

impl ActivityState {
    pub(super) fn new(
        index: usize,
        served: &Served,
        shared: &Shared,
        faults: mpsc::UnboundedSender<(usize, Error)>,
        now: Instant,
    ) -> Self {
        let (Shared { config, host, options, .. }, spec) = (shared, served.spec.clone());
        let budget = Budget::new(&spec, config.reserve, host.deadline).no_poll_after(options.last_poll);
        let deadlines = Deadlines::new(host.deadline, host.stop.clone(), budget.time_after_stop(&spec), config.reserve);
        let runner = TaskRunner {
            scope: Arc::new(Scope {
                spec: spec.clone(),
                deadlines,
                backends: host.backends.clone(),
                invocation: host.invocation.clone(),
            }),
            handler: served.handler.clone(),
            handler_runtime: host.handler_runtime.clone(),
            service: host.service.clone(),
            hooks: served.hooks.clone(),
            // The drain outlives its tasks, so it is there to receive this.
            stop_claiming: Arc::new(move |error| drop(faults.send((index, error)))),
        };
        let output = config.metrics_namespace.clone().map(|namespace| (namespace, host.metrics.clone()));
        let mut state = Self {
            sharing: Sharing::new(shared, &spec, budget, now),
            pressure: Pressure::new(if host.table.is_some() { Arc::default() } else { served.back_pressure.clone() }),
            index,
            runner: Arc::new(runner),
            readiness: Readiness::NotStarted,
            budget,
            pollers: Pollers::new(spec.min_pollers, spec.max_pollers, now),
            rounds: Rounds::default(),
            rate: SharedLimiter::new(Rate::of(&spec), now),
            faults: Faults::new(served.refused_in_a_row.clone()),
            metrics: Metrics::new(output, spec.arn.clone()),
            summary: Summary::empty(Stopped::Idle),
            in_hand: 0,
            blocked_handlers: 0,
            hang_up: (spec.poll_mode == PollMode::HangUp).then(CancellationToken::new),
            next_reminder: now,
            spec,
        };
        if let Err(error) = state.budget.require_one_poll(&state.spec.name, now) {
            state.faults.stop_claiming(error);
        }
        state
    }

    /// How many more tasks the event's `max_tasks` allows.
    fn allowance(&self, shared: &Shared) -> u64 {
        shared.options.max_tasks - self.summary.received
    }

    /// When it will have listened in vain for long enough. Without a deadline, never.
    fn idle_at(&self, shared: &Shared) -> Option<Instant> {
        shared.host.deadline?;
        Some(self.pollers.listening_since()?.max(shared.busy_until) + self.spec.poll_time)
    }

    fn is_idle(&self, shared: &Shared, now: Instant) -> bool {
        self.idle_at(shared).is_some_and(|at| at <= now)
    }

    /// Whether it has no poll open and can never open another.
    fn is_exhausted(&self, shared: &Shared, now: Instant) -> bool {
        self.pollers.open() == 0 && (self.allowance(shared) == 0 || !self.budget.allows_poll(now))
    }

    /// Without a table the next invocation knows nothing of this one's last start, so a slow rate's gap is sat out here.
    fn rate_gap_end(&self, shared: &Shared) -> Option<Instant> {
        let last_receipt =
            self.budget.last_receipt().filter(|_| self.allowance(shared) > 0 && self.sharing.is_none())?;
        Some(self.rate.get().next_start().min(last_receipt))
    }

    fn is_turned_away(&self) -> bool {
        self.sharing.as_ref().is_some_and(|sharing| sharing.lease.is_turned_away())
    }

    /// Whether the drain may end, as far as this activity goes.
    pub(super) fn is_done(&self, shared: &Shared, now: Instant) -> bool {
        if self.in_hand > 0 {
            return false;
        }
        let has_finished = match self.pause_end(shared) {
            Some(_) => self.is_paused_for_long(shared, now) || self.allowance(shared) == 0,
            None => {
                (self.is_idle(shared, now) || self.is_exhausted(shared, now))
                    && self.rate_gap_end(shared).is_none_or(|at| at <= now)
            }
        };
        has_finished || self.faults.fatal.is_some() || self.is_turned_away()
    }

    /// Whether it has told the table all that it has to.
    pub(super) fn has_settled(&self) -> bool {
        self.sharing.as_ref().is_none_or(|sharing| !sharing.is_behind)
    }

    /// Starts whatever is due, and says when to look again.
    pub(super) fn advance(&mut self, shared: &mut Shared, closing: bool, now: Instant) -> Option<Instant> {
        let pause_end = self.pause_end(shared);
        let has_lease = self.sharing.as_ref().is_none_or(|it| it.allows_poll(shared.host.clock, self.budget, now));
        let may_claim = !closing && has_lease && pause_end.is_none();
        let mut wake = None;
        if may_claim && self.faults.fatal.is_none() {
            wake = self.keep_polling(shared, now);
        }
        if !may_claim || self.faults.fatal.is_some() {
            wake = self.end_polls(shared, now);
        }
        if !closing && !may_claim {
            // Time spent waiting is no listening.
            self.pollers.forget_listening();
        }
        let can_poll_again = self.faults.fatal.is_none() && self.allowance(shared) > 0 && self.budget.allows_poll(now);
        let lease = self.keep_lease(shared, !closing && can_poll_again, now);
        // Just after its last poll, a holder has a lease to hand over and a standby no more reason to wait.
        let last_poll = self.sharing.as_ref().and(self.budget.last_poll()).filter(|at| *at >= now);
        let handover = last_poll.map(|at| at + Duration::from_millis(1));
        let notices = [self.announce_pause(shared, pause_end, now), self.remind_of_fault(shared, closing, now)];
        // Nothing tells the drain when a task books its start, and a poll or a hand-over may wait for that.
        let booking = (self.rate.get().unbooked > 0 && (self.spec.tasks_per_second.is_some() || !can_poll_again))
            .then(|| now + ROOM_INTERVAL);
        [wake, lease, handover, booking, self.metrics.flush_if_due(now)].into_iter().chain(notices).flatten().min()
    }

    fn keep_polling(&mut self, shared: &mut Shared, now: Instant) -> Option<Instant> {
        self.start_handler(shared, now);
        let next_poll = self.open_polls(shared, now);
        if self.is_exhausted(shared, now) && !self.is_idle(shared, now) {
            self.pollers.listen_through_open_polls();
        }
        self.rounds.reset();
        self.pollers.resume_listening(now);
        let last_receipt = self.budget.last_receipt();
        if last_receipt.is_some_and(|at| at <= now) {
            self.hang_up();
        }
        [next_poll, last_receipt, self.idle_at(shared), self.rate_gap_end(shared)]
            .into_iter()
            .flatten()
            .filter(|at| *at > now)
            .min()
    }

    fn start_handler(&mut self, shared: &mut Shared, now: Instant) {
        if self.readiness != Readiness::NotStarted {
            return;
        }
        self.readiness = Readiness::Ready;
        if let Some(starting) = self.runner.handler.start(&self.runner.scope) {
            self.readiness = Readiness::Starting;
            let timeout = self.budget.time_to_last_poll(now).min(MAX_START_TIME);
            shared.work.spawn(self.index, work::start_handler(self.runner.clone(), starting, timeout));
        }
    }

    /// Opens the polls that are due, and says when another may be. Polls can't be taken back, so
    /// each open one holds a slot, and a share of `max_tasks`, of the rate and of the handler's room.
    fn open_polls(&mut self, shared: &mut Shared, now: Instant) -> Option<Instant> {
        while self.readiness == Readiness::Ready && self.budget.allows_poll(now) {
            let open = self.pollers.open();
            let elsewhere = self.sharing.as_ref().map_or(0, |it| it.lease.slots_taken(shared.host.clock.now()));
            let has_slot = elsewhere + self.in_hand + open < self.spec.concurrency
                && (open as u64) < self.allowance(shared)
                && (!self.is_probing() || open + self.pressure.probes_in_hand == 0);
            let due = self.pollers.next_wanted().filter(|_| has_slot)?.max(self.rate.get().next_poll(open)?);
            if due > now {
                return Some(due);
            }
            if !self
                .runner
                .handler
                .has_room(self.in_hand + open)
                .map_err(|error| self.faults.stop_claiming(error))
                .ok()?
            {
                self.pollers.listen_through_open_polls();
                return Some(now + ROOM_INTERVAL);
            }
            self.pollers.opened(now);
            self.summary.polls += 1;
            let poll = work::poll(self.runner.clone(), shared.worker_name.clone(), self.hang_up.clone(), now);
            shared.work.spawn(self.index, poll);
        }
        None
    }

    /// Ends the open polls as the mode says, and says when to look again.
    fn end_polls(&mut self, shared: &mut Shared, now: Instant) -> Option<Instant> {
        self.hang_up();
        let machine = self.spec.release_machine.as_ref().filter(|_| self.spec.poll_mode == PollMode::Release)?;
        let open = Some(self.pollers.open()).filter(|open| *open > 0)?;
        if self.rounds.due(now)? <= now {
            if !self.rounds.begin(open) {
                warn!(
                    activity = self.spec.name,
                    "release markers did not reach this worker's polls, which are waited out for up to 60 s. \
                     Another worker probably took them: share a table with it, or use wait mode"
                );
                return None;
            }
            for _ in 0..open {
                let start = release::start(self.runner.clone(), machine.clone(), now);
                shared.work.spawn(self.index, async { Event::ReleaseStarted(start.await) });
            }
        }
        self.rounds.due(now)
    }

    /// Closes the open polls, if the mode allows it.
    fn hang_up(&mut self) {
        if let Some(signal) = &mut self.hang_up {
            std::mem::take(signal).cancel();
        }
    }

    /// The drain's own error comes only at its end, which other activities may put off for ever.
    fn remind_of_fault(&mut self, shared: &Shared, closing: bool, now: Instant) -> Option<Instant> {
        let fault = self.faults.fatal.as_ref().filter(|_| !closing && shared.config.activities.len() > 1)?;
        if self.next_reminder <= now {
            error!(activity = self.spec.name, errorType = ?fault.kind(), "no more tasks are claimed: {fault}");
            self.next_reminder = now + REMINDER_INTERVAL;
        }
        Some(self.next_reminder)
    }

    /// Its name and summary, and the error that it fails the invocation with.
    pub(super) fn finish(mut self, shared: &Shared, now: Instant) -> ((String, Summary), Option<Error>) {
        self.metrics.flush();
        let (stopping, is_idle) = (shared.host.stop.is_signalled(), self.is_idle(shared, now));
        // A short budget must not hide a broken set-up.
        if let Some(error) = self.pollers.only_error().filter(|_| !is_idle && !stopping) {
            self.faults.stop_claiming(self.polling_error("met only errors", error));
        }
        if let Some(error) = self.unsettled_lease(shared) {
            self.faults.stop_claiming(error);
        }
        let (is_paused, has_polled) =
            (self.pause_end(shared).is_some(), self.sharing.is_none() || self.summary.polls > 0);
        let has_allowance = self.allowance(shared) > 0;
        let was_relieved = self.is_turned_away();
        let error = self.faults.into_error();
        self.summary.stopped = match () {
            () if error.is_some() || self.blocked_handlers > 0 => Stopped::Error,
            () if stopping => Stopped::Shutdown,
            () if !has_allowance => Stopped::MaxTasks,
            () if is_paused => Stopped::Paused,
            () if !has_polled => Stopped::AlreadyAwake,
            () if is_idle || was_relieved => Stopped::Idle,
            () => Stopped::Budget,
        };
        ((self.spec.name.clone(), self.summary), error)
    }
}
