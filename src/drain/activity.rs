//! One activity's share of a drain: what it starts next, and what it makes of the work that comes back.

use std::sync::{Arc, Once};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::blocked::{BlockedLog, LongWait};
use super::errors::Errors;
use super::handler_start::HandlerStart;
use super::host::Served;
use super::notices::Notices;
use super::polling::Polling;
use super::progress::{DRY_POLL, Progress};
use super::release;
use super::shared::{Drain, Phase};
use super::tally::Tally;
use super::timing::earliest;
use super::work::{Event, PollReply};
use crate::admission::{Budget, Core, PollPermit, QueueId, QueueState, Refusal};
use crate::config::ActivitySpec;
use crate::config::settings::UNITS_KEY;
use crate::handler::Scope;
use crate::jobs::{OpenJobs, counted};
use crate::lease::Now;
use crate::model::{Deadlines, Error, ErrorKind};
use crate::service::{ServiceFault, Task};
use crate::task::{Ended, TaskRunner};

pub(super) struct ActivityDrain {
    pub(super) queue: QueueId,
    served: Served,
    pub(super) spec: Arc<ActivitySpec>,
    pub(super) runner: Arc<TaskRunner>,
    pub(super) handler: HandlerStart,
    pub(super) polling: Polling,
    jobs: Option<Arc<OpenJobs>>,
    /// Not before the lease is held, and not after a wake-up that came as it was freed.
    pub(super) knows_jobs: bool,
    /// One of its tasks has failed, and will come back with an input that the worker doesn't recognise.
    pub(super) expects_unknown_retry: bool,
    pub(super) errors: Errors,
    pub(super) blocked: BlockedLog,
    pub(super) long_wait: Option<LongWait>,
    pub(super) notices: Notices,
    pub(super) progress: Progress,
    pub(super) tally: Tally,
}

impl ActivityDrain {
    /// A running task sends an error that would hit every task to `task_errors`, with `queue`.
    pub(super) fn new(
        queue: QueueId,
        served: &Served,
        drain: &Drain,
        task_errors: mpsc::UnboundedSender<(QueueId, Error)>,
    ) -> Self {
        let Drain { config, host, options, began, .. } = drain;
        let spec = served.spec.clone();
        let budget = drain.admission.lock().budget(queue);
        // A job's probe is its execution, and its start must not be cut short.
        let can_cancel_probes = served.handler.can_be_cancelled() && spec.job_machine.is_none();
        let place = config.activities.iter().take_while(|other| other.arn != spec.arn).count();
        let scope = Scope {
            spec: spec.clone(),
            deadlines: Deadlines::new(host.lifetime, host.stop.clone(), budget.time_per_task(), config.reserve),
            task_time: budget.task_time,
            policy: options.policies.of(place),
            can_cancel_probes,
            backends: host.backends.clone(),
            invocation: host.invocation.clone(),
        };
        let jobs = options.jobs_of(&spec);
        let handler = served.handler.clone();
        let runner = TaskRunner {
            scope: Arc::new(scope),
            handler: jobs.iter().fold(handler, |handler, jobs| counted(handler, jobs.clone())),
            handler_runtime: host.handler_runtime.clone(),
            service: host.service.clone(),
            hooks: served.hooks.clone(),
            warned_of_no_group: Arc::new(Once::new()),
            // The drain outlives its tasks, so it is there to receive this.
            stop_claiming: Arc::new(move |error| drop(task_errors.send((queue, error)))),
        };
        let mut errors = Errors::new(served.refused_in_a_row.clone());
        if let Err(error) = budget.require_one_poll(&spec, *began) {
            errors.stop_claiming(error);
        }
        Self {
            queue,
            served: served.clone(),
            runner: Arc::new(runner),
            handler: HandlerStart::NotStarted,
            polling: Polling::new(queue, spec.clone(), *began),
            jobs,
            knows_jobs: false,
            expects_unknown_retry: false,
            errors,
            blocked: BlockedLog::new(&spec.name, *began),
            long_wait: None,
            notices: Notices::new(&spec.name, *began),
            progress: Progress::new(*began),
            tally: Tally::new(drain, &spec),
            spec,
        }
    }

    pub(super) fn state(&self, drain: &Drain) -> QueueState {
        drain.admission.lock().state(self.queue, drain.now)
    }

    pub(super) fn budget(&self, drain: &Drain) -> Budget {
        drain.admission.lock().budget(self.queue)
    }

    /// Starts whatever is due, and says when to look again.
    pub(super) fn advance(&mut self, drain: &mut Drain, phase: Phase) -> Option<Instant> {
        let now = drain.now;
        if self.next_try(drain, phase).is_some_and(|at| at <= now.instant) {
            self.errors.try_again();
            self.handler = HandlerStart::NotStarted;
        }
        if self.handler == HandlerStart::Ready
            && self.errors.fatal().is_none()
            && let Some(error) = self.runner.handler.error()
        {
            self.handler_failed(drain, error);
        }
        let (for_round, state, budget) = {
            let core = &mut *drain.admission.lock();
            self.jobs.as_ref().inspect(|jobs| jobs.exchange_with(core, self.queue, now));
            let for_round = core.end_failed_round(self.queue, self.is_claiming(phase), now);
            (for_round, core.state(self.queue, now), core.budget(self.queue))
        };
        if state.has_no_units {
            self.errors.stop_claiming(no_units(&self.spec));
        }
        if drain.admission.has_panicked() {
            self.errors.stop_claiming(Error::host("the worker has a bug", "it panicked while it applied the limits"));
        }
        let (for_slots, slots_blocked_by) = self.grant_slots(drain, self.is_claiming(phase));
        self.log_groups(drain, &state);
        let conclusions = drain.admission.lock().take_conclusions(self.queue);
        conclusions.iter().for_each(|conclusion| self.notices.concluded(conclusion));
        // The other activities of its named limit would wait for a poll that is left open.
        let is_handing_over = self.spec.limit.is_some() && drain.host.has_leases() && state.is_spent;
        let for_polls = match self.is_claiming(phase) && !is_handing_over {
            true => self.claim(drain),
            false => self.polling.end(drain, &self.runner),
        };
        self.progress.set_blocked_by(slots_blocked_by.or(self.blocked.current()), now.instant);
        self.progress.apply_state(&state);
        // Just after its last poll, a holder has a lease to hand over and a standby no more reason to wait.
        let last_poll = budget.last_poll().filter(|at| *at >= now.instant && drain.host.has_leases());
        let for_hand_over = last_poll.map(|at| at + Duration::from_millis(1));
        let for_pause = self.notices.pause(state.pause, &mut self.tally.metrics, now);
        let mut for_reminder = None;
        if let Some(fatal) = self.errors.fatal() {
            self.blocked.stopped_by(fatal, now.instant);
            let goes_on = phase == Phase::Claiming && drain.config.activities.len() > 1;
            for_reminder = goes_on.then(|| self.notices.remind_of(fatal, now.instant));
        }
        let for_metrics = self.tally.metrics.flush_if_due(now.instant);
        earliest([
            for_round,
            for_slots,
            for_polls,
            for_hand_over,
            for_pause,
            for_reminder,
            for_metrics,
            self.next_try(drain, phase),
        ])
    }

    fn log_groups(&mut self, drain: &Drain, state: &QueueState) {
        if self.spec.groups.is_none() {
            return;
        }
        let policy = &self.runner.scope.policy;
        if self.tally.summary.received > 0 && policy.is_settled() {
            self.notices.groups_held_back(policy.get().why_groups_are_held_back());
        }
        self.notices.too_many_groups(state.has_too_many_groups);
        let pauses = drain.admission.lock().take_new_pauses(self.queue);
        for (group, pause) in pauses {
            self.notices.group_paused(&group, &pause, &mut self.tally.metrics, drain.now);
        }
    }

    /// While this worker holds a named limit for its other activities, no tick can serve one that an error has
    /// stopped. So it tries again as the ticks would.
    fn next_try(&mut self, drain: &Drain, phase: Phase) -> Option<Instant> {
        let shuts_ticks_out = self.spec.limit.is_some() && drain.host.has_leases() && phase == Phase::Claiming;
        self.errors.next_try(drain.now.instant).filter(|_| shuts_ticks_out)
    }

    fn is_claiming(&self, phase: Phase) -> bool {
        phase == Phase::Claiming && self.errors.fatal().is_none()
    }

    /// Whether it would poll, now or later.
    pub(super) fn wants_polls(&self, core: &Core, phase: Phase, now: Now) -> bool {
        self.is_claiming(phase) && !core.is_spent(self.queue, now) && !self.makes_way(now.instant)
    }

    /// Takes a piece of work that has come back.
    pub(super) fn apply(&mut self, drain: &mut Drain, event: Event) {
        let now = drain.now.instant;
        match event {
            Event::HandlerStarted(Ok(())) => self.handler_started(drain),
            Event::HandlerStarted(Err(error)) => self.handler_failed(drain, error),
            Event::StopClaiming(error) => self.errors.stop_claiming(error),
            Event::PollEnded { permit, began, reply } => self.poll_ended(drain, permit, reply, began),
            Event::TaskEnded(ended) => self.task_ended(drain, *ended),
            Event::TableReplied(_) | Event::Listed(_) => unreachable!("that work is not an activity's"),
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
        let Some(budget) = self.served.budget_by_function(self.budget(drain)) else { return };
        // A standby may come this far with little time left, which is no fault of the settings.
        match budget.require_one_poll(&self.spec, drain.began) {
            Ok(()) => self.served.warn_of_gaps(drain.host, budget, drain.began),
            Err(error) => self.errors.stop_claiming(error),
        }
        if self.budget(drain) != budget {
            drain.admission.lock().set_budget(self.queue, budget);
            let scope = Arc::make_mut(&mut Arc::make_mut(&mut self.runner).scope);
            scope.task_time = budget.task_time;
            scope.deadlines.time_per_task = budget.time_per_task();
        }
    }

    fn handler_failed(&mut self, drain: &Drain, error: Error) {
        if let Err(fatal) = self.handler.failed(error, &self.spec.name, drain.host.lifetime, drain.now.instant) {
            self.errors.stop_claiming(fatal);
        }
    }

    fn poll_ended(&mut self, drain: &mut Drain, permit: PollPermit, reply: PollReply, began: Instant) {
        let now = drain.now.instant;
        if matches!(reply, PollReply::Task(_) | PollReply::Nothing) {
            self.polling.replied(now);
        }
        let has_waited = now - began > DRY_POLL && !matches!(reply, PollReply::Failed(_));
        if has_waited && !drain.admission.lock().holds_tasks(self.queue) {
            self.progress.ran_dry();
        }
        match reply {
            PollReply::Task(task) => match release::marked_activity(&task.input) {
                Some(named) => self.answer_marker(drain, task, &named, began),
                None => self.run_task(drain, task, permit, began),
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

    fn run_task(&mut self, drain: &mut Drain, task: Task, permit: PollPermit, began: Instant) {
        let now = drain.now.instant;
        self.tally.summary.received += 1;
        self.progress.task_received(drain.now);
        let (refusal, ending) = self.runner.clone().run(task, permit, now);
        drain.work.spawn(self.queue, async move { Event::TaskEnded(Box::new(ending.await)) });
        if let Some(stay) = drain.stay.as_mut().filter(|_| refusal != Some(Refusal::OpenJobs)) {
            // A successor must know of the task, even if it takes over before the task has ended.
            stay.budget.record_work(drain.now.wall);
        }
        // The end of a job wakes the worker, so a task that waits for one is no reason to stay.
        match refusal {
            Some(Refusal::OpenJobs) => self.polling.pollers.got_task_that_cannot_start(began, now),
            _ => self.polling.pollers.got_task(began, now),
        }
    }

    fn answer_marker(&mut self, drain: &mut Drain, marker: Task, named: &str, began: Instant) {
        self.polling.pollers.got_reply(began);
        if !drain.admission.lock().holds_tasks(self.queue) {
            self.progress.ran_dry();
        }
        if let Err(error) = release::check_address(drain.config, &self.spec, named) {
            self.errors.fail_at_the_end(error);
        }
        let answer = release::answer(self.runner.clone(), marker.token);
        drain.work.spawn(self.queue, async { Event::MarkerAnswered(answer.await) });
    }

    fn task_ended(&mut self, drain: &mut Drain, mut ended: Ended) {
        drain.admission.lock().learned_rate(self.queue).inspect(|rate| self.tally.metrics.pace(*rate));
        if ended.refusal != Some(Refusal::OpenJobs) {
            drain.record_work();
        }
        if let Some(failure) = ended.delivery.failure.as_ref().filter(|_| !ended.delivery.is_requeued()) {
            self.expects_unknown_retry |= self.runner.scope.policy.get().is_retried_unrecognised(failure.error());
        }
        self.tally.task_ended(&mut ended, drain.now.instant);
        self.progress.task_ended(&ended.delivery, drain.now);
        self.errors.task_ended(ended.delivery);
    }

    /// `is_holder` is given for its own lease. A wake-up that was turned away counts on this worker to listen.
    pub(super) fn lease_replied(&mut self, was_woken: bool, is_holder: Option<bool>) {
        if let Some(is_holder) = is_holder {
            self.knows_jobs = is_holder || (self.knows_jobs && !was_woken);
        }
        if was_woken {
            self.polling.pollers.listen_through_open_polls();
        }
    }
}

fn no_units(spec: &ActivitySpec) -> Error {
    let name = &spec.name;
    let (problem, fix) = match &spec.units_key {
        Some(pointers) => (
            format!("{UNITS_KEY} of {name} is {:?}, and ten outputs had no number there", pointers.join(",")),
            "Point it at the number, or fix the handler".to_owned(),
        ),
        None => (
            format!("ten tasks of {name} did not report how many units they used"),
            format!("Set {UNITS_KEY}, or call Context::add_units"),
        ),
    };
    Error::new(
        ErrorKind::InvalidSettings,
        format!("{problem}, so the limit on units would have no effect. {fix}, and then run `resume`"),
    )
}
