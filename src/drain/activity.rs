//! One activity's share of a drain: what it starts next, and what it makes of the work that comes back.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;
use tracing::warn;

use super::errors::Errors;
use super::handler_start::HandlerStart;
use super::holdups::Holdups;
use super::lease_keeper::LeaseKeeper;
use super::notices::Notices;
use super::pollers::PROMPT;
use super::polling::Polling;
use super::tally::Tally;
use super::work::{Event, PollReply, TableReply};
use super::{Drain, Phase, Served, earliest, release};
use crate::admission::{Admission, Blocked, Budget, Permit, Reason, Situation};
use crate::config::ActivitySpec;
use crate::handler::Scope;
use crate::lease::Standing;
use crate::model::{Deadlines, Error, Lifetime, Stopped, Summary};
use crate::service::{ServiceFault, Task};
use crate::task::{Ended, TaskRunner};

/// An invocation sits out a pause this long. For a longer one it returns, since waiting is billed.
const MAX_SIT_OUT: Duration = Duration::from_secs(10);
/// With a table, it leaves a start that is further away than this to the next tick.
const TICK: Duration = Duration::from_secs(60);

pub(super) struct ActivityDrain {
    index: usize,
    served: Served,
    spec: Arc<ActivitySpec>,
    runner: Arc<TaskRunner>,
    admission: Admission,
    handler: HandlerStart,
    polling: Polling,
    lease: Option<LeaseKeeper>,
    errors: Errors,
    holdups: Holdups,
    /// The latest limit that was met, if it lasts until a known time.
    long_wait: Option<LongWait>,
    notices: Notices,
    tally: Tally,
}

/// It is remembered because freeing the lease hides it: admission then says only `not_holder`.
#[derive(Clone, Copy)]
struct LongWait {
    reason: Reason,
    until: Instant,
    situation: Situation,
}

pub(super) struct Finished {
    pub(super) name: String,
    pub(super) summary: Summary,
    /// What it fails the invocation with.
    pub(super) error: Option<Error>,
    pub(super) blocked_handlers: usize,
}

impl ActivityDrain {
    /// A running task sends an error that would hit every task to `task_errors`, with `index`.
    pub(super) fn new(
        index: usize,
        served: &Served,
        drain: &Drain,
        task_errors: mpsc::UnboundedSender<(usize, Error)>,
    ) -> Self {
        let Drain { config, host, options, .. } = drain;
        let spec = served.spec.clone();
        let budget = Budget::new(&spec, config.reserve, host.lifetime).no_poll_after(options.last_poll);
        // A function's timeout that was read before will do, unless it is too long. It may have been lowered since.
        let known = served.budget_by_function(budget).filter(|known| known.allows_poll(drain.began));
        let budget = known.unwrap_or(budget);
        let scope = Scope {
            spec: spec.clone(),
            deadlines: Deadlines::new(host.lifetime, host.stop.clone(), budget.time_per_task(), config.reserve),
            task_time: budget.task_time,
            backends: host.backends.clone(),
            invocation: host.invocation.clone(),
        };
        let runner = TaskRunner {
            scope: Arc::new(scope),
            handler: served.handler.clone(),
            handler_runtime: host.handler_runtime.clone(),
            service: host.service.clone(),
            hooks: served.hooks.clone(),
            // The drain outlives its tasks, so it is there to receive this.
            stop_claiming: Arc::new(move |error| drop(task_errors.send((index, error)))),
        };
        let back_pressure = if host.table.is_some() { Arc::default() } else { served.back_pressure.clone() };
        let mut errors = Errors::new(served.refused_in_a_row.clone());
        if let Err(error) = budget.require_one_poll(&spec, drain.began) {
            errors.stop_claiming(error);
        }
        Self {
            index,
            runner: Arc::new(runner),
            admission: Admission::new(
                &spec,
                budget,
                options.max_tasks,
                back_pressure,
                host.clock,
                drain.changes.clone(),
            ),
            handler: HandlerStart::NotStarted,
            polling: Polling::new(index, spec.clone(), drain.began),
            lease: LeaseKeeper::new(index, &spec, drain, budget),
            errors,
            served: served.clone(),
            long_wait: None,
            holdups: Holdups::new(&spec.name, drain.began),
            notices: Notices::new(&spec.name, drain.began),
            tally: Tally::new(drain, &spec),
            spec,
        }
    }

    /// Starts whatever is due, and says when to look again.
    pub(super) fn advance(&mut self, drain: &mut Drain, phase: Phase, now: Instant) -> Option<Instant> {
        if self.handler == HandlerStart::Ready
            && let Some(error) = self.runner.handler.error()
        {
            self.handler_failed(drain, error, now);
        }
        let for_round = self.admission.end_failed_round(self.is_claiming(phase) && !self.admission.is_spent(now), now);
        let for_polls = match self.is_claiming(phase) {
            true => self.claim(drain, now),
            false => self.polling.end(drain, &self.runner, now),
        };
        if let Some(fatal) = self.errors.fatal() {
            self.holdups.stopped_by(fatal, now);
        }
        let for_lease = self.keep_lease(drain, phase, now);
        let for_pause = self.notices.pause(&self.admission, &mut self.tally.metrics, drain.host.clock, now);
        let for_reminder = match self.errors.fatal() {
            Some(fatal) if phase == Phase::Claiming && drain.config.activities.len() > 1 => {
                Some(self.notices.remind_of(fatal, now))
            }
            _ => None,
        };
        let for_metrics = self.tally.metrics.flush_if_due(now);
        earliest([for_round, for_polls, for_lease, for_pause, for_reminder, for_metrics])
    }

    fn is_claiming(&self, phase: Phase) -> bool {
        phase == Phase::Claiming && self.errors.fatal().is_none()
    }

    fn situation(&self, now: Instant) -> Situation {
        let lease = match &self.lease {
            None => Standing::NoTable,
            Some(_) if self.makes_way(now) => Standing::NotHolder,
            Some(lease) => lease.standing(now),
        };
        Situation { now, lease, handler: self.handler.readiness() }
    }

    /// A worker that can't work leaves the lease to one that may be able to.
    fn makes_way(&self, now: Instant) -> bool {
        self.handler.is_overdue(now) || self.polling.makes_way_until(now).is_some()
    }

    /// Opens the polls that are wanted and allowed, and says when to look again.
    fn claim(&mut self, drain: &mut Drain, now: Instant) -> Option<Instant> {
        let mut situation = self.situation(now);
        let may_poll = self.admission.allows_polling(&situation);
        // The handler is first started when it is needed. From then on it is tried until it is ready.
        if may_poll.is_ok() || self.handler != HandlerStart::NotStarted {
            let time_left = self.admission.budget.time_to_last_poll(now);
            if let Some(starting) = self.handler.begin(&self.runner, time_left, now) {
                drain.work.spawn(self.index, starting);
            }
            situation.handler = self.handler.readiness();
        }
        let for_polls = match may_poll {
            Ok(()) => self.keep_polling(drain, &situation),
            Err(blocked) => {
                // No poll is open meanwhile, so this time must not count toward the idle timeout.
                self.polling.pollers.forget_listening();
                earliest([self.wait(blocked, &situation), self.polling.end(drain, &self.runner, now)])
            }
        };
        earliest([for_polls, self.handler.next_change(now), self.polling.makes_way_until(now)])
    }

    fn keep_polling(&mut self, drain: &mut Drain, situation: &Situation) -> Option<Instant> {
        let now = situation.now;
        let opened = self.open_polls(drain, situation);
        if self.polling.pollers.open() > 0 {
            self.holdups.clear(now);
        }
        self.long_wait = match opened {
            Err(Blocked { reason, until: Some(until) }) => Some(LongWait { reason, until, situation: *situation }),
            _ => None,
        };
        let next_poll = match opened {
            Ok(next_wanted) => next_wanted,
            Err(blocked) => {
                // The idle timeout counts only time in which a poll was open, and now none follows those that ended.
                if blocked.reason == Reason::NoRoom || (self.is_exhausted(now) && !self.is_idle(drain, now)) {
                    self.polling.pollers.listen_through_open_polls();
                }
                self.wait(blocked, situation)
            }
        };
        self.polling.go_on(now);
        let last_receipt = self.admission.budget.last_receipt();
        if last_receipt.is_some_and(|at| at <= now) {
            self.polling.hang_up();
        }
        let moments = [next_poll, last_receipt, self.idle_at(drain), self.rate_gap_end()];
        moments.into_iter().flatten().filter(|at| *at > now).min()
    }

    /// Opens polls until enough are open, and says when the next is wanted. The error says what stood in the way.
    fn open_polls(&mut self, drain: &mut Drain, situation: &Situation) -> Result<Option<Instant>, Blocked> {
        loop {
            match self.polling.pollers.next_wanted() {
                Some(at) if at <= situation.now => {}
                later => return Ok(later),
            }
            let permit = self.admission.try_acquire(situation, |claimed| self.runner.handler.has_room(claimed))?;
            self.polling.open(drain, &self.runner, permit, situation.now);
            self.tally.summary.polls += 1;
        }
    }

    /// Notes why no poll opens, and says when to look again.
    fn wait(&mut self, blocked: Blocked, situation: &Situation) -> Option<Instant> {
        if self.polling.pollers.open() > 0 {
            return blocked.until;
        }
        let explain = || explain(blocked.reason, situation, &self.admission, self.lease.as_ref());
        earliest([blocked.until, self.holdups.note(blocked.reason, explain, situation.now)])
    }

    fn keep_lease(&mut self, drain: &mut Drain, phase: Phase, now: Instant) -> Option<Instant> {
        self.lease.as_ref()?;
        let wants_polls = self.is_claiming(phase) && !self.admission.is_spent(now) && !self.makes_way(now);
        let next_call = self.lease.as_mut()?.advance(drain, &self.admission, wants_polls, self.holdups.stored(), now);
        // Just after its last poll, a holder has a lease to hand over and a standby no more reason to wait.
        let last_poll = self.admission.budget.last_poll().filter(|at| *at >= now);
        earliest([next_call, last_poll.map(|at| at + Duration::from_millis(1))])
    }

    /// Takes a piece of work that has come back.
    pub(super) fn apply(&mut self, drain: &mut Drain, event: Event, now: Instant) {
        match event {
            Event::HandlerStarted(Ok(())) => self.handler_started(drain),
            Event::HandlerStarted(Err(error)) => self.handler_failed(drain, error, now),
            Event::StopClaiming(error) => self.errors.stop_claiming(error),
            Event::PollEnded { permit, began, reply } => self.poll_ended(drain, permit, reply, began, now),
            Event::TaskEnded(ended) => self.task_ended(drain, *ended, now),
            Event::TableReplied(reply) => self.table_replied(drain, *reply, now),
            Event::MarkerAnswered(problem) => self.errors.marker_answered(problem),
            Event::ReleaseStarted(started) => {
                self.polling.release_started(&started, now);
                if started.is_ok() {
                    self.tally.released(now);
                }
            }
        }
    }

    fn handler_started(&mut self, drain: &Drain) {
        self.handler = HandlerStart::Ready;
        let Some(budget) = self.served.budget_by_function(self.admission.budget) else { return };
        // A standby may come this far with little time left, which is no fault of the settings.
        match budget.require_one_poll(&self.spec, drain.began) {
            Ok(()) => self.served.warn_of_gaps(drain.host, budget, drain.began),
            Err(error) => self.errors.stop_claiming(error),
        }
        if budget == self.admission.budget {
            return;
        }
        self.admission.budget = budget;
        let scope = Arc::make_mut(&mut Arc::make_mut(&mut self.runner).scope);
        scope.task_time = budget.task_time;
        scope.deadlines.time_per_task = budget.time_per_task();
        if let Some(lease) = &mut self.lease {
            lease.follow_budget(drain, budget);
        }
    }

    fn handler_failed(&mut self, drain: &Drain, error: Error, now: Instant) {
        if let Err(fatal) = self.handler.failed(error, &self.spec.name, drain.host.lifetime, now) {
            self.errors.stop_claiming(fatal);
        }
    }

    fn poll_ended(&mut self, drain: &mut Drain, permit: Permit, reply: PollReply, began: Instant, now: Instant) {
        if matches!(reply, PollReply::Task(_) | PollReply::Nothing) {
            self.polling.replied(now);
        }
        match reply {
            PollReply::Task(task) => match release::marked_activity(&task.input) {
                Some(named) => self.answer_marker(drain, task, &named, began),
                None => self.run_task(drain, permit, task, began, now),
            },
            PollReply::Nothing => self.polling.pollers.got_nothing(began),
            PollReply::HungUp => self.polling.pollers.closed(began),
            PollReply::Failed(error) => {
                self.tally.summary.lost_polls += u64::from(error.fault == ServiceFault::NoReply);
                if let Err(fatal) = self.polling.failed(&error, drain.host, began, now) {
                    self.errors.stop_claiming(fatal);
                }
            }
        }
    }

    fn answer_marker(&mut self, drain: &mut Drain, marker: Task, named: &str, began: Instant) {
        self.polling.pollers.got_reply(began);
        if let Err(error) = release::check_address(drain.config, &self.spec, named) {
            self.errors.fail_at_the_end(error);
        }
        let answer = release::answer(self.runner.clone(), marker.token);
        drain.work.spawn(self.index, async { Event::MarkerAnswered(answer.await) });
    }

    fn run_task(&mut self, drain: &mut Drain, permit: Permit, task: Task, began: Instant, now: Instant) {
        if drain.options.expects_no_backlog && self.tally.summary.received == 0 && now - began <= PROMPT {
            warn!(
                activity = self.spec.name,
                "a task was waiting while no watched machine ran. Add its machine to WORKER_WATCH_ARNS"
            );
        }
        self.polling.pollers.got_task(began, now);
        self.tally.summary.received += 1;
        let ending = self.runner.clone().run(task, permit, now);
        drain.work.spawn(self.index, async move { Event::TaskEnded(Box::new(ending.await)) });
    }

    fn task_ended(&mut self, drain: &mut Drain, mut ended: Ended, now: Instant) {
        if let Some(pace) = &self.admission.back_pressure().pace {
            self.tally.metrics.pace(pace.per_second);
        }
        drain.busy_until = drain.busy_until.max(now);
        self.tally.task_ended(&mut ended, now);
        self.errors.task_ended(ended.delivery);
    }

    fn table_replied(&mut self, drain: &mut Drain, reply: TableReply, now: Instant) {
        let Some(lease) = &mut self.lease else { return };
        let outcome = match lease.replied(drain, &self.admission, reply, now) {
            Ok(outcome) => outcome,
            Err(fatal) => return self.errors.stop_claiming(fatal),
        };
        self.admission.close_breaker_if_off();
        if let Some(wait) = outcome.first_start_in {
            self.admission.start_nothing_before(now + Duration::from_millis(wait));
        }
        if outcome.was_woken {
            drain.busy_until = drain.busy_until.max(now);
            self.polling.pollers.listen_through_open_polls();
        }
        if let Some(end) = lease.work_ends() {
            self.runner.scope.deadlines.set_lease_end(end);
        }
    }

    /// Whether the drain may end, as far as this activity goes.
    pub(super) fn is_done(&self, drain: &Drain, now: Instant) -> bool {
        if self.admission.in_use().tasks > 0 {
            return false;
        }
        if self.errors.fatal().is_some() || self.is_turned_away() {
            return true;
        }
        if let Some(pause) = self.admission.pause() {
            return self.admission.has_reached_max_tasks() || self.is_too_long_to_sit_out(drain, pause, now);
        }
        if self.waits_past_next_tick(drain, now) {
            return true;
        }
        let has_no_more_polls = self.is_idle(drain, now) || self.is_exhausted(now);
        has_no_more_polls && self.rate_gap_end().is_none_or(|at| at <= now)
    }

    fn is_too_long_to_sit_out(&self, drain: &Drain, pause: Blocked, now: Instant) -> bool {
        let is_too_long = |end: Instant| end - now > MAX_SIT_OUT || !self.admission.budget.allows_poll(end);
        drain.host.lifetime != Lifetime::LongRunning && pause.until.is_some_and(is_too_long)
    }

    /// With a table, the next tick knows as much as this one, so a long wait for a start or a slot is not billed.
    fn waits_past_next_tick(&self, drain: &Drain, now: Instant) -> bool {
        if self.lease.is_none() || drain.host.lifetime == Lifetime::LongRunning || self.polling.pollers.open() > 0 {
            return false;
        }
        let Some(LongWait { until, .. }) = self.long_wait else { return false };
        until - now > TICK || (until > now && !self.admission.budget.allows_poll(until))
    }

    /// When it will have listened in vain for long enough. A long-running worker never has.
    fn idle_at(&self, drain: &Drain) -> Option<Instant> {
        if drain.host.lifetime == Lifetime::LongRunning {
            return None;
        }
        let listening_since = self.polling.pollers.listening_since()?;
        Some(listening_since.max(drain.busy_until) + self.spec.poll_time)
    }

    fn is_idle(&self, drain: &Drain, now: Instant) -> bool {
        self.idle_at(drain).is_some_and(|at| at <= now)
    }

    /// Whether it has no poll open and can never open another.
    fn is_exhausted(&self, now: Instant) -> bool {
        self.polling.pollers.open() == 0 && self.admission.is_spent(now)
    }

    /// Without a table the next invocation knows nothing of this one's last start, so a slow rate's gap is sat out here.
    fn rate_gap_end(&self) -> Option<Instant> {
        if self.lease.is_some() || self.spec.tasks_per_second.is_none() || self.admission.has_reached_max_tasks() {
            return None;
        }
        Some(self.admission.next_start().min(self.admission.budget.last_receipt()?))
    }

    fn is_turned_away(&self) -> bool {
        self.lease.as_ref().is_some_and(|keeper| keeper.lease.is_turned_away())
    }

    /// Whether it has told the table all that it has to.
    pub(super) fn has_settled(&self) -> bool {
        self.lease.as_ref().is_none_or(LeaseKeeper::has_settled)
    }

    pub(super) fn finish(mut self, drain: &Drain, now: Instant) -> Finished {
        self.tally.metrics.flush();
        // A short budget must not hide a broken set-up.
        if !self.is_idle(drain, now)
            && !drain.host.stop.is_signalled()
            && let Some(error) = self.polling.only_errors()
        {
            self.errors.stop_claiming(error);
        }
        if let Some(error) = self.lease.as_ref().and_then(|lease| lease.unsettled(drain)) {
            self.errors.stop_claiming(error);
        }
        self.log_last_holdup(drain, now);
        let mut stopped = self.why_it_stopped(drain, now);
        let error = self.errors.into_error();
        let Tally { summary, blocked_handlers, .. } = self.tally;
        if error.is_some() || blocked_handlers > 0 {
            stopped = Stopped::Error;
        }
        Finished { name: self.spec.name.clone(), summary: Summary { stopped, ..summary }, error, blocked_handlers }
    }

    /// A drain that returns at once has had no time to say why.
    fn log_last_holdup(&mut self, drain: &Drain, now: Instant) {
        let (reason, situation) = match self.long_wait {
            Some(wait) if self.waits_past_next_tick(drain, now) => (wait.reason, wait.situation),
            _ if self.is_turned_away() && !drain.options.is_wake_up => (Reason::NotHolder, self.situation(now)),
            _ => return,
        };
        self.holdups.finish(reason, || explain(reason, &situation, &self.admission, self.lease.as_ref()), now);
    }

    fn why_it_stopped(&self, drain: &Drain, now: Instant) -> Stopped {
        if drain.host.stop.is_signalled() {
            Stopped::Shutdown
        } else if self.admission.has_reached_max_tasks() {
            Stopped::MaxTasks
        } else if self.admission.pause().is_some() {
            Stopped::Paused
        } else if self.waits_past_next_tick(drain, now) {
            Stopped::Budget
        } else if self.lease.is_some() && self.tally.summary.polls == 0 {
            Stopped::AlreadyAwake
        } else if self.is_idle(drain, now) || self.is_turned_away() {
            Stopped::Idle
        } else {
            Stopped::Budget
        }
    }
}

fn explain(reason: Reason, situation: &Situation, admission: &Admission, lease: Option<&LeaseKeeper>) -> String {
    match lease {
        Some(lease) if reason == Reason::NotHolder => lease.why_not_holder(),
        _ => admission.explain(reason, situation),
    }
}
