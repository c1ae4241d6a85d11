//! The loop that polls, hands out tasks and decides when to stop.
//!
//! Every poll, task and release is a member of one set of background work, and the drain returns
//! only when that set is empty. So nothing is left open, and nothing outlives the invocation.

mod activity;
mod breaker;
mod budget;
mod faults;
mod pause;
mod pollers;
mod rate;
mod release;
mod replies;
mod sharing;
mod work;

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::config::Config;
use crate::handler::LambdaInvocation;
use crate::lease::{Clock, Table};
use crate::model::{Error, ErrorKind, MAX_WORKER_NAME_BYTES, Stop, Stopped, Summary, cut, sleep_until_some};
use crate::service::{Backends, Service};
use crate::telemetry::MetricsSink;
use activity::ActivityState;
pub(crate) use activity::Served;
pub(crate) use budget::Budget;
#[cfg(all(test, feature = "cli"))]
pub(crate) use release::marker;
use work::{Event, Work};

/// What the host supplies.
pub(crate) struct Host {
    pub(crate) service: Arc<dyn Service>,
    /// With one, only the holder of an activity's lease polls it.
    pub(crate) table: Option<Arc<dyn Table>>,
    pub(crate) clock: Clock,
    pub(crate) backends: Backends,
    pub(crate) invocation: Option<LambdaInvocation>,
    pub(crate) handler_runtime: Handle,
    /// Tells this invocation from others. It is the worker's name, unless the settings give one.
    pub(crate) id: String,
    /// A long-running worker has none.
    pub(crate) deadline: Option<Instant>,
    pub(crate) stop: Stop,
    pub(crate) metrics: MetricsSink,
}

/// What one invocation's event adds to the settings.
pub(crate) struct DrainOptions {
    /// Per activity.
    pub(crate) max_tasks: u64,
    /// Idleness counts from here at the earliest.
    pub(crate) busy_until: Instant,
    /// No poll starts after this, whatever time is left.
    pub(crate) last_poll: Option<Instant>,
    pub(crate) is_wake_up: bool,
    /// No watched machine was running, so a task that was waiting comes from one that is not listed.
    pub(crate) expects_no_backlog: bool,
}

/// What the activities of one drain share.
struct Shared<'a> {
    config: &'a Config,
    host: &'a Host,
    options: DrainOptions,
    worker_name: Arc<str>,
    work: Work,
    began: Instant,
    /// Idleness counts from here: the last moment at which a task of any activity ended.
    busy_until: Instant,
}

pub(crate) async fn drain(
    config: &Config,
    served: &[Served],
    host: &Host,
    options: DrainOptions,
) -> Result<Summary, Error> {
    let mut now = Instant::now();
    let (faults, mut reported_faults) = mpsc::unbounded_channel();
    let worker_name = cut(config.name.as_ref().unwrap_or(&host.id), MAX_WORKER_NAME_BYTES).into();
    let mut shared = Shared {
        config,
        host,
        worker_name,
        work: Work::default(),
        began: now,
        busy_until: options.busy_until,
        options,
    };
    let begin = |(index, served)| ActivityState::new(index, served, &shared, faults.clone(), now);
    let mut activities = Vec::from_iter(served.iter().enumerate().map(begin));
    loop {
        let stopping = host.stop.is_signalled();
        let closing = stopping || activities.iter().all(|activity| activity.is_done(&shared, now));
        let wake = activities.iter_mut().filter_map(|activity| activity.advance(&mut shared, closing, now)).min();
        if closing && shared.work.is_empty() && activities.iter().all(ActivityState::has_settled) {
            return finish(activities, &shared, now);
        }
        // A step may have ended the last activity, and then the others must close.
        if !closing && activities.iter().all(|activity| activity.is_done(&shared, now)) {
            continue;
        }
        // All four only wait: the work itself lives in the set.
        let next = tokio::select! {
            biased;
            Some((index, error)) = reported_faults.recv() => Some((index, Event::Fault(error))),
            Some(finished) = shared.work.next() => Some(finished),
            () = host.stop.signalled(), if !stopping => None,
            () = sleep_until_some(wake) => None,
        };
        now = Instant::now();
        if let Some((index, event)) = next {
            activities[index].apply(&mut shared, event, now);
        }
    }
}

/// When activities end for different reasons, the invocation gives the first of these.
const REASONS: [Stopped; 7] = [
    Stopped::Error,
    Stopped::Shutdown,
    Stopped::MaxTasks,
    Stopped::Budget,
    Stopped::Paused,
    Stopped::Idle,
    Stopped::AlreadyAwake,
];

fn finish(activities: Vec<ActivityState>, shared: &Shared, now: Instant) -> Result<Summary, Error> {
    let blocked = activities.iter().map(|activity| activity.blocked_handlers).sum();
    let (summaries, errors): (Vec<_>, Vec<_>) = activities.into_iter().map(|it| it.finish(shared, now)).unzip();
    let reason = REASONS.into_iter().find(|reason| summaries.iter().any(|(_, summary)| summary.stopped == *reason));
    let summary = Summary::total(reason.unwrap_or(Stopped::Idle), summaries);
    match blocked_error(blocked).into_iter().chain(errors.into_iter().flatten()).reduce(Error::and) {
        None => Ok(summary),
        Some(error) => Err(error.with_summary(Summary { stopped: Stopped::Error, ..summary })),
    }
}

fn blocked_error(handlers: usize) -> Option<Error> {
    let message = format!(
        "{handlers} cancelled handler(s) did not stop, because a handler blocks its thread. Move blocking \
         work to tokio::task::spawn_blocking, and check Context::is_cancelled there"
    );
    (handlers > 0).then(|| Error::new(ErrorKind::HandlerBlocked, message))
}
