//! The loop that polls, hands out tasks and decides when to stop.
//!
//! Every poll, task and release is a member of one set of background work, and the drain returns
//! only when that set is empty. So nothing is left open, and nothing outlives the invocation.

mod budget;
mod lane;
mod metrics;
mod pace;
mod pollers;
mod release;
mod summary;

use std::future::Future;
use std::sync::Arc;

use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::{Instrument, warn};

use crate::config::Config;
use crate::horizon::{Horizon, sleep_until_some};
use crate::service::{ServiceError, Task};
use crate::task::{Desk, Ended};
use crate::{Error, ErrorKind};
pub(crate) use budget::Budget;
use lane::{Event, Lane};
pub(crate) use metrics::Sink as MetricsSink;
#[cfg(all(test, feature = "cli"))]
pub(crate) use release::marker;
pub use summary::{Stopped, Summary};

/// What one invocation adds to the settings.
pub(crate) struct Terms {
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
    horizon: Horizon,
    budget: Budget<'a>,
    worker_name: Arc<str>,
    lanes: Vec<Lane>,
    work: JoinSet<(usize, Event)>,
    /// Idleness counts from here: the last moment at which a task arrived or ended.
    busy_until: Instant,
    summary: Summary,
    error: Option<Error>,
    blocked_handlers: usize,
}

impl<'a> Drain<'a> {
    pub(crate) fn new(config: &'a Config, horizon: Horizon, desks: Vec<Desk>, terms: Terms) -> Self {
        let now = Instant::now();
        let lanes = desks.into_iter().enumerate().map(|(index, desk)| Lane::new(config, index, desk, &terms, now));
        let lanes = lanes.collect();
        Self {
            config,
            budget: Budget::new(config, horizon.deadline(), terms.last_poll),
            horizon,
            worker_name: terms.worker_name,
            lanes,
            work: JoinSet::new(),
            busy_until: terms.busy_until,
            summary: Summary::empty(Stopped::Idle),
            error: None,
            blocked_handlers: 0,
        }
    }

    pub(crate) async fn run(mut self) -> Result<Summary, Error> {
        let mut now = Instant::now();
        loop {
            let stopping = self.horizon.is_stopping();
            let winding_down = stopping || self.error.is_some() || self.is_done(now);
            if winding_down && self.work.is_empty() {
                return self.finish(now);
            }
            let wake = if winding_down { self.end_polls(now) } else { self.keep_polling(now) };
            let wake = self.lanes.iter_mut().filter_map(|lane| lane.metrics.flush_if_due(now)).chain(wake).min();
            // All three only wait: the work itself lives in the set.
            let joined = tokio::select! {
                biased;
                Some(joined) = self.work.join_next() => Some(joined),
                () = self.horizon.stopping(), if !stopping => None,
                () = sleep_until_some(wake) => None,
            };
            now = Instant::now();
            match joined {
                Some(Ok((lane, event))) => self.apply(lane, event, now),
                // Handlers run elsewhere, so this is a bug in the worker and its counts are void.
                Some(Err(error)) => std::panic::resume_unwind(error.into_panic()),
                None => {}
            }
        }
    }

    /// When `lane` will have listened in vain for long enough. Without a deadline, never.
    fn quiet_at(&self, lane: &Lane) -> Option<Instant> {
        self.horizon.deadline()?;
        Some(lane.pollers.listening_since()?.max(self.busy_until) + self.config.poll_time)
    }

    fn is_quiet(&self, lane: &Lane, now: Instant) -> bool {
        self.quiet_at(lane).is_some_and(|at| at <= now)
    }

    /// Whether `lane` has no poll open and can never open another.
    fn is_spent(&self, lane: &Lane, now: Instant) -> bool {
        lane.pollers.open() == 0 && (lane.reached_max_tasks() || !self.budget.allows_poll(now))
    }

    fn is_done(&self, now: Instant) -> bool {
        self.lanes.iter().all(|lane| {
            let has_finished = self.is_quiet(lane, now) || self.is_spent(lane, now);
            lane.in_hand == 0 && has_finished && self.rested_at(lane).is_none_or(|at| at <= now)
        })
    }

    /// The next invocation knows nothing of this one's last start, so a slow rate's gap is sat out here.
    fn rested_at(&self, lane: &Lane) -> Option<Instant> {
        let last_receipt = self.budget.last_receipt().filter(|_| !lane.reached_max_tasks())?;
        Some(lane.pace.next_start().min(last_receipt))
    }

    /// Opens the polls that are due, and says when to look again.
    fn keep_polling(&mut self, now: Instant) -> Option<Instant> {
        let last_receipt = self.budget.last_receipt();
        let mut moments = Vec::from_iter(last_receipt);
        for index in 0..self.lanes.len() {
            while self.budget.allows_poll(now) && self.lanes[index].next_poll().is_some_and(|at| at <= now) {
                let poll = self.lanes[index].poll(now, self.worker_name.clone());
                self.spawn(index, poll);
                self.summary.polls += 1;
            }
            if self.is_spent(&self.lanes[index], now) && !self.is_quiet(&self.lanes[index], now) {
                self.lanes[index].pollers.listen_through_open_polls();
            }
            let lane = &mut self.lanes[index];
            lane.rounds.reset();
            if last_receipt.is_some_and(|at| at <= now) {
                lane.hang_up();
            }
            moments.extend(lane.next_poll());
            moments.extend(self.quiet_at(&self.lanes[index]));
            moments.extend(self.rested_at(&self.lanes[index]));
        }
        moments.into_iter().filter(|at| *at > now).min()
    }

    /// Ends the open polls as the mode says, and says when to look again.
    fn end_polls(&mut self, now: Instant) -> Option<Instant> {
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            lane.hang_up();
            if lane.next_release(now).is_some_and(|at| at <= now) {
                lane.release(now).into_iter().for_each(|start| self.spawn(index, start));
            }
        }
        self.lanes.iter().filter_map(|lane| lane.next_release(now)).min()
    }

    fn spawn(&mut self, lane: usize, work: impl Future<Output = Event> + Send + 'static) {
        self.work.spawn(async move { (lane, work.await) }.in_current_span());
    }

    fn apply(&mut self, index: usize, event: Event, now: Instant) {
        let lane = &mut self.lanes[index];
        match event {
            Event::Polled { began, reply: Ok(Some(task)) } => self.receive(index, task, began, now),
            Event::Polled { began, reply: Ok(None) } => lane.pollers.got_nothing(began),
            Event::Polled { began, reply: Err(error) } => self.poll_failed(index, error, began, now),
            Event::HungUp { began } => lane.pollers.closed(began),
            Event::TaskEnded(ended) => self.task_ended(index, ended, now),
            Event::ReleaseStarted(started) => {
                lane.rounds.started(now, started.as_ref().err());
                match started {
                    Ok(()) => {
                        self.summary.releases += 1;
                        lane.metrics.released(now);
                    }
                    Err(error) => warn!(
                        activity = lane.desk.activity.name(),
                        %error,
                        "states:StartExecution failed on the release machine, so a poll may have to be waited out"
                    ),
                }
            }
            Event::MarkerAnswered(answered) => self.fail(answered.err()),
        }
    }

    fn receive(&mut self, index: usize, task: Task, began: Instant, now: Instant) {
        let lane = &mut self.lanes[index];
        if release::is_marker(&task.input, &lane.desk.activity) {
            lane.pollers.got_reply(began);
            let answer = lane.answer_marker(task);
            return self.spawn(index, answer);
        }
        lane.pollers.got_task(began, now);
        let work = lane.take(task, now);
        self.spawn(index, work);
        self.summary.received += 1;
    }

    fn task_ended(&mut self, index: usize, ended: Ended, now: Instant) {
        self.lanes[index].in_hand -= 1;
        self.lanes[index].metrics.task_ended(ended.outcome, ended.duration, now);
        self.busy_until = self.busy_until.max(now);
        self.summary.count(ended.outcome);
        self.blocked_handlers += usize::from(ended.handler_blocked);
        self.fail(ended.error);
    }

    fn poll_failed(&mut self, index: usize, error: ServiceError, began: Instant, now: Instant) {
        let lane = &mut self.lanes[index];
        let permanent = (!error.is_passing()).then(|| polling_error(lane, "failed", &error));
        if lane.pollers.got_error(began, now, error.clone()) && permanent.is_none() {
            warn!(activity = lane.desk.activity.name(), %error, "states:GetActivityTask failed, and is retried");
        }
        // A long-running worker has no next invocation to hand over to, so it keeps trying.
        let lasting = lane.pollers.lasting_outage(now).filter(|_| self.horizon.deadline().is_some());
        let lasting = lasting.map(|error| polling_error(lane, "met only errors for 30 s", error));
        self.fail(permanent.or(lasting));
    }

    /// Stops the claiming of tasks. The first error is the one that the invocation fails with.
    fn fail(&mut self, error: Option<Error>) {
        self.error = self.error.take().or(error);
    }

    fn finish(mut self, now: Instant) -> Result<Summary, Error> {
        self.lanes.iter_mut().for_each(|lane| lane.metrics.flush());
        let restless: Vec<_> = self.lanes.iter().filter(|lane| !self.is_quiet(lane, now)).collect();
        self.summary.stopped = if self.horizon.is_stopping() {
            Stopped::Shutdown
        } else if self.lanes.iter().any(Lane::reached_max_tasks) {
            Stopped::MaxTasks
        } else if restless.is_empty() {
            Stopped::Idle
        } else {
            Stopped::Budget
        };
        // A short budget must not hide a broken set-up.
        let broken = restless
            .iter()
            .filter(|_| !self.horizon.is_stopping())
            .find_map(|lane| lane.pollers.only_error().map(|error| polling_error(lane, "met only errors", error)));
        let blocked = (self.blocked_handlers > 0).then(|| blocked_error(self.blocked_handlers, self.error.as_ref()));
        match blocked.or(self.error).or(broken) {
            None => Ok(self.summary),
            Some(error) => Err(error.with_summary(Summary { stopped: Stopped::Error, ..self.summary })),
        }
    }
}

fn polling_error(lane: &Lane, what: &str, error: &ServiceError) -> Error {
    let (action, activity) = ("states:GetActivityTask", &lane.desk.activity);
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
