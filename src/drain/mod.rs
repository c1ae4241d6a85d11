//! The loop that polls, hands out tasks and decides when to stop.
//!
//! Every poll, task and release is a member of one set of background work, and the drain returns
//! only when that set is empty. So nothing is left open, and nothing outlives the invocation.

mod activity;
mod budget;
mod pollers;
mod rate;
mod release;

use std::future::Future;
use std::sync::Arc;

use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::{Instrument, warn};

use crate::config::Config;
use crate::model::{Deadlines, Error, ErrorKind, Stopped, Summary, sleep_until_some};
use crate::service::{ServiceError, Task};
use crate::task::{Ended, TaskRunner};
use crate::telemetry::MetricsSink;
use activity::{ActivityState, Event};
pub(crate) use budget::Budget;
#[cfg(all(test, feature = "cli"))]
pub(crate) use release::marker;

/// What one invocation adds to the settings.
pub(crate) struct DrainOptions {
    pub(crate) worker_name: Arc<str>,
    /// Per activity.
    pub(crate) max_tasks: u64,
    /// Idleness counts from here at the earliest.
    pub(crate) busy_until: Instant,
    /// No poll starts after this, whatever time is left.
    pub(crate) last_poll: Option<Instant>,
    pub(crate) metrics: MetricsSink,
}

pub(crate) struct Drain<'a> {
    config: &'a Config,
    deadlines: Deadlines,
    budget: Budget<'a>,
    worker_name: Arc<str>,
    activities: Vec<ActivityState>,
    work: JoinSet<(usize, Event)>,
    /// Idleness counts from here: the last moment at which a task arrived or ended.
    busy_until: Instant,
    summary: Summary,
    error: Option<Error>,
    blocked_handlers: usize,
}

impl<'a> Drain<'a> {
    pub(crate) fn new(
        config: &'a Config,
        deadlines: Deadlines,
        runners: Vec<TaskRunner>,
        options: DrainOptions,
    ) -> Self {
        let now = Instant::now();
        let activities = runners
            .into_iter()
            .enumerate()
            .map(|(index, runner)| ActivityState::new(config, index, runner, &options, now));
        let activities = activities.collect();
        Self {
            config,
            budget: Budget::new(config, deadlines.deadline(), options.last_poll),
            deadlines,
            worker_name: options.worker_name,
            activities,
            work: JoinSet::new(),
            busy_until: options.busy_until,
            summary: Summary::empty(Stopped::Idle),
            error: None,
            blocked_handlers: 0,
        }
    }

    pub(crate) async fn run(mut self) -> Result<Summary, Error> {
        let mut now = Instant::now();
        loop {
            let stopping = self.deadlines.is_stopping();
            let winding_down = stopping || self.error.is_some() || self.is_done(now);
            if winding_down && self.work.is_empty() {
                return self.finish(now);
            }
            let wake = if winding_down { self.end_polls(now) } else { self.keep_polling(now) };
            let wake = self.activities.iter_mut().filter_map(|state| state.metrics.flush_if_due(now)).chain(wake).min();
            // All three only wait: the work itself lives in the set.
            let joined = tokio::select! {
                biased;
                Some(joined) = self.work.join_next() => Some(joined),
                () = self.deadlines.stopping(), if !stopping => None,
                () = sleep_until_some(wake) => None,
            };
            now = Instant::now();
            match joined {
                Some(Ok((state, event))) => self.apply(state, event, now),
                // Handlers run elsewhere, so this is a bug in the worker and its counts are void.
                Some(Err(error)) => std::panic::resume_unwind(error.into_panic()),
                None => {}
            }
        }
    }

    /// When `state` will have listened in vain for long enough. Without a deadline, never.
    fn idle_at(&self, state: &ActivityState) -> Option<Instant> {
        self.deadlines.deadline()?;
        Some(state.pollers.listening_since()?.max(self.busy_until) + self.config.poll_time)
    }

    fn is_idle(&self, state: &ActivityState, now: Instant) -> bool {
        self.idle_at(state).is_some_and(|at| at <= now)
    }

    /// Whether `state` has no poll open and can never open another.
    fn is_exhausted(&self, state: &ActivityState, now: Instant) -> bool {
        state.pollers.open() == 0 && (state.reached_max_tasks() || !self.budget.allows_poll(now))
    }

    fn is_done(&self, now: Instant) -> bool {
        self.activities.iter().all(|state| {
            let has_finished = self.is_idle(state, now) || self.is_exhausted(state, now);
            state.in_hand == 0 && has_finished && self.rate_gap_end(state).is_none_or(|at| at <= now)
        })
    }

    /// The next invocation knows nothing of this one's last start, so a slow rate's gap is sat out here.
    fn rate_gap_end(&self, state: &ActivityState) -> Option<Instant> {
        let last_receipt = self.budget.last_receipt().filter(|_| !state.reached_max_tasks())?;
        Some(state.rate.next_start().min(last_receipt))
    }

    /// Opens the polls that are due, and says when to look again.
    fn keep_polling(&mut self, now: Instant) -> Option<Instant> {
        let last_receipt = self.budget.last_receipt();
        let mut moments = Vec::from_iter(last_receipt);
        for index in 0..self.activities.len() {
            while self.budget.allows_poll(now) && self.activities[index].next_poll().is_some_and(|at| at <= now) {
                let poll = self.activities[index].poll(now, self.worker_name.clone());
                self.spawn(index, poll);
                self.summary.polls += 1;
            }
            if self.is_exhausted(&self.activities[index], now) && !self.is_idle(&self.activities[index], now) {
                self.activities[index].pollers.listen_through_open_polls();
            }
            let state = &mut self.activities[index];
            state.rounds.reset();
            if last_receipt.is_some_and(|at| at <= now) {
                state.hang_up();
            }
            moments.extend(state.next_poll());
            moments.extend(self.idle_at(&self.activities[index]));
            moments.extend(self.rate_gap_end(&self.activities[index]));
        }
        moments.into_iter().filter(|at| *at > now).min()
    }

    /// Ends the open polls as the mode says, and says when to look again.
    fn end_polls(&mut self, now: Instant) -> Option<Instant> {
        for index in 0..self.activities.len() {
            let state = &mut self.activities[index];
            state.hang_up();
            if state.next_release(now).is_some_and(|at| at <= now) {
                state.release(now).into_iter().for_each(|start| self.spawn(index, start));
            }
        }
        self.activities.iter().filter_map(|state| state.next_release(now)).min()
    }

    fn spawn(&mut self, state: usize, work: impl Future<Output = Event> + Send + 'static) {
        self.work.spawn(async move { (state, work.await) }.in_current_span());
    }

    fn apply(&mut self, index: usize, event: Event, now: Instant) {
        let state = &mut self.activities[index];
        match event {
            Event::Polled { began, reply: Ok(Some(task)) } => self.receive(index, task, began, now),
            Event::Polled { began, reply: Ok(None) } => state.pollers.got_nothing(began),
            Event::Polled { began, reply: Err(error) } => self.poll_failed(index, error, began, now),
            Event::HungUp { began } => state.pollers.closed(began),
            Event::TaskEnded(ended) => self.task_ended(index, ended, now),
            Event::ReleaseStarted(started) => {
                state.rounds.started(now, started.as_ref().err());
                match started {
                    Ok(()) => {
                        self.summary.releases += 1;
                        state.metrics.released(now);
                    }
                    Err(error) => warn!(
                        activity = state.runner.activity.name(),
                        %error,
                        "states:StartExecution failed on the release machine, so a poll may have to be waited out"
                    ),
                }
            }
            Event::MarkerAnswered(answered) => self.fail(answered.err()),
        }
    }

    fn receive(&mut self, index: usize, task: Task, began: Instant, now: Instant) {
        let state = &mut self.activities[index];
        if release::is_marker(&task.input, &state.runner.activity) {
            state.pollers.got_reply(began);
            let answer = state.answer_marker(task);
            return self.spawn(index, answer);
        }
        state.pollers.got_task(began, now);
        let work = state.take(task, now);
        self.spawn(index, work);
        self.summary.received += 1;
    }

    fn task_ended(&mut self, index: usize, ended: Ended, now: Instant) {
        self.activities[index].in_hand -= 1;
        self.activities[index].metrics.task_ended(ended.outcome, ended.duration, now);
        self.busy_until = self.busy_until.max(now);
        self.summary.count(ended.outcome);
        self.blocked_handlers += usize::from(ended.handler_blocked);
        self.fail(ended.error);
    }

    fn poll_failed(&mut self, index: usize, error: ServiceError, began: Instant, now: Instant) {
        let state = &mut self.activities[index];
        let permanent = (!error.is_transient()).then(|| polling_error(state, "failed", &error));
        if state.pollers.got_error(began, now, error.clone()) && permanent.is_none() {
            warn!(activity = state.runner.activity.name(), %error, "states:GetActivityTask failed, and is retried");
        }
        // A long-running worker has no next invocation to hand over to, so it keeps trying.
        let lasting = state.pollers.lasting_outage(now).filter(|_| self.deadlines.deadline().is_some());
        let lasting = lasting.map(|error| polling_error(state, "met only errors for 30 s", error));
        self.fail(permanent.or(lasting));
    }

    /// Stops the claiming of tasks. The first error is the one that the invocation fails with.
    fn fail(&mut self, error: Option<Error>) {
        self.error = self.error.take().or(error);
    }

    fn finish(mut self, now: Instant) -> Result<Summary, Error> {
        self.activities.iter_mut().for_each(|state| state.metrics.flush());
        let restless: Vec<_> = self.activities.iter().filter(|state| !self.is_idle(state, now)).collect();
        self.summary.stopped = if self.deadlines.is_stopping() {
            Stopped::Shutdown
        } else if self.activities.iter().any(ActivityState::reached_max_tasks) {
            Stopped::MaxTasks
        } else if restless.is_empty() {
            Stopped::Idle
        } else {
            Stopped::Budget
        };
        // A short budget must not hide a broken set-up.
        let broken = restless
            .iter()
            .filter(|_| !self.deadlines.is_stopping())
            .find_map(|state| state.pollers.only_error().map(|error| polling_error(state, "met only errors", error)));
        let blocked = (self.blocked_handlers > 0).then(|| blocked_error(self.blocked_handlers, self.error.as_ref()));
        match blocked.or(self.error).or(broken) {
            None => Ok(self.summary),
            Some(error) => Err(error.with_summary(Summary { stopped: Stopped::Error, ..self.summary })),
        }
    }
}

fn polling_error(state: &ActivityState, what: &str, error: &ServiceError) -> Error {
    let (action, activity) = ("states:GetActivityTask", &state.runner.activity);
    let message = format!("{action} on {activity} {what}: {error}. {}", error.advice(action));
    Error::new(ErrorKind::PollFailed, message)
}

fn blocked_error(handlers: usize, other: Option<&Error>) -> Error {
    let also = other.map(|error| format!(". Also, {error}")).unwrap_or_default();
    let message = format!(
        "{handlers} cancelled handler(s) did not stop, because a handler blocks its thread. Move blocking \
         work to tokio::task::spawn_blocking, and check Context::is_cancelled there{also}"
    );
    Error::new(ErrorKind::HandlerBlocked, message)
}
