//! The loop that polls, hands out tasks and decides when to stop.
//!
//! Every poll, task, release and call to the table is a member of one set of background work, and the
//! drain returns only when that set is empty. So nothing is left open, and nothing outlives the invocation.
//!
//! Each turn of the loop lets every activity start what is due, waits for one piece of work to come
//! back, and hands that to its activity.

mod activity;
mod claiming;
mod ending;
mod errors;
mod handler_start;
mod holdups;
mod host;
mod keeper;
mod lease_keeper;
mod notices;
mod pollers;
mod polling;
mod progress;
mod release;
mod setup;
mod tally;
mod turns;
mod work;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::admission::Admission;
use crate::config::{ActivitySpec, Config, LivePolicies};
use crate::jobs::OpenJobs;
use crate::lease::Now;
use crate::model::{Changes, Error, ErrorKind, MAX_WORKER_NAME_BYTES, Stopped, Summary, cut, sleep_until_some};
use activity::ActivityDrain;
use ending::Finished;
pub(crate) use host::{Host, Served};
use keeper::Keeper;
use lease_keeper::LeaseKeeper;
#[cfg(all(test, feature = "cli"))]
pub(crate) use release::marker;
use work::{Event, Work};

/// A holder whose polls or whose handler's start have failed for this long makes way for another worker.
const MAX_TIME_UNABLE: Duration = Duration::from_secs(30);

/// Between two ticks of the schedule that we ship.
const TICK: Duration = Duration::from_secs(60);

/// What one invocation's event adds to the settings.
pub(crate) struct DrainOptions {
    /// Per activity.
    pub(crate) max_tasks: u64,
    pub(crate) is_wake_up: bool,
    /// The index of the activity that a wake-up names. Only it is polled, and those that share a limit with it.
    pub(crate) only: Option<usize>,
    /// Of each activity that has jobs.
    pub(crate) jobs: Vec<Arc<OpenJobs>>,
    pub(crate) policies: Arc<LivePolicies>,
}

impl DrainOptions {
    fn jobs_of(&self, spec: &ActivitySpec) -> Option<Arc<OpenJobs>> {
        self.jobs.iter().find(|jobs| jobs.spec.arn == spec.arn).cloned()
    }
}

/// What the activities of one drain have in common.
struct Drain<'a> {
    config: &'a Config,
    host: &'a Host,
    options: DrainOptions,
    admission: Admission,
    keepers: Vec<Keeper>,
    worker_name: Arc<str>,
    work: Work,
    began: Instant,
    /// When this turn of the loop began.
    now: Now,
    /// Idleness counts from here: the last moment at which a task of any activity ended.
    busy_until: Instant,
}

impl Drain<'_> {
    /// An activity's own lease, and then that of its named limit.
    fn leases_of(&self, queue: usize) -> Vec<&LeaseKeeper> {
        let lease = |limiter: &usize| self.keepers[*limiter].lease();
        self.admission.with(|core| core.queues[queue].limiters.iter().filter_map(lease).collect())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Claiming,
    /// No activity has more to do, so each ends its polls and frees its lease. A task that falls into
    /// one of those polls takes the drain back to claiming.
    Closing,
}

pub(crate) async fn drain(
    config: &Config,
    served: &[Served],
    changes: &Changes,
    host: &Host,
    options: DrainOptions,
) -> Result<Summary, Error> {
    let now = host.clock.read();
    let polled =
        Vec::from_iter(served.iter().filter(|it| options.only.is_none_or(|only| goes_with(it, &served[only]))));
    let (core, keepers) = setup::limiters(config, &polled, host, &options, now);
    let mut drain = Drain {
        config,
        host,
        options,
        admission: Admission::new(core, host.clock, changes.clone()),
        keepers,
        worker_name: cut(config.name.as_ref().unwrap_or(&host.id), MAX_WORKER_NAME_BYTES).into(),
        work: Work::default(),
        began: now.instant,
        now,
        busy_until: now.instant,
    };
    let (error_sender, mut task_errors) = mpsc::unbounded_channel();
    let activity = |(index, served): (usize, &&Served)| ActivityDrain::new(index, served, &drain, error_sender.clone());
    let mut activities = Vec::from_iter(polled.iter().enumerate().map(activity));
    loop {
        let changed = changes.next();
        let is_stopping = host.stop.is_signalled();
        keeper::tell(&mut drain, &activities);
        let phase = if is_stopping { Phase::Closing } else { phase_of(&activities, &drain) };
        let for_activities = activities.iter_mut().filter_map(|it| it.advance(&mut drain, phase)).min();
        let wake = earliest([for_activities, keeper::advance(&mut drain, &activities, phase)]);
        drain.admission.with(|core| core.wake_lines(drain.now));
        let has_settled = || drain.keepers.iter().filter_map(Keeper::lease).all(LeaseKeeper::has_settled);
        match phase {
            Phase::Closing if drain.work.is_empty() && has_settled() => {
                keeper::tell(&mut drain, &activities);
                return finish(activities, &drain);
            }
            // That step ended the last activity, so now all must close.
            Phase::Claiming if phase_of(&activities, &drain) == Phase::Closing => continue,
            _ => {}
        }
        // Every branch only waits: the work itself lives in the set.
        let next = tokio::select! {
            biased;
            Some((index, error)) = task_errors.recv() => Some((index, Event::StopClaiming(error))),
            Some(finished) = drain.work.next() => Some(finished),
            () = changed => None,
            () = host.stop.signalled(), if !is_stopping => None,
            () = sleep_until_some(wake) => None,
        };
        drain.now = host.clock.read();
        match next {
            Some((index, Event::TableReplied(reply))) => {
                keeper::table_replied(&mut drain, &mut activities, index, *reply)
            }
            Some((index, event)) => activities[index].apply(&mut drain, event),
            None => {}
        }
    }
}

/// Whether a wake-up for `named` polls this activity. It takes a named limit's lease for all its activities.
fn goes_with(activity: &Served, named: &Served) -> bool {
    activity.spec.arn == named.spec.arn || (named.spec.limit.is_some() && activity.spec.limit == named.spec.limit)
}

fn phase_of(activities: &[ActivityDrain], drain: &Drain) -> Phase {
    if activities.iter().all(|activity| activity.is_done(drain)) { Phase::Closing } else { Phase::Claiming }
}

/// The earliest of the moments at which to look again.
fn earliest<const N: usize>(moments: [Option<Instant>; N]) -> Option<Instant> {
    moments.into_iter().flatten().min()
}

/// When activities end for different reasons, the invocation gives the first of these.
const PRECEDENCE: [Stopped; 8] = [
    Stopped::Error,
    Stopped::Shutdown,
    Stopped::MaxTasks,
    Stopped::Budget,
    Stopped::Paused,
    Stopped::JobsRunning,
    Stopped::Idle,
    Stopped::AlreadyAwake,
];

fn finish(activities: Vec<ActivityDrain>, drain: &Drain) -> Result<Summary, Error> {
    let mut summaries = Vec::new();
    let mut errors = Vec::new();
    let mut blocked_handlers = 0;
    for activity in activities {
        let Finished { name, summary, error, blocked_handlers: own } = activity.finish(drain);
        summaries.push((name, summary));
        errors.extend(error);
        blocked_handlers += own;
    }
    if blocked_handlers > 0 {
        errors.insert(0, blocked_error(blocked_handlers));
    }
    let is_given = |stopped: &Stopped| summaries.iter().any(|(_, summary)| summary.stopped == *stopped);
    let stopped = PRECEDENCE.into_iter().find(is_given).unwrap_or(Stopped::Idle);
    for spec in &drain.config.activities {
        if !summaries.iter().any(|(name, _)| *name == spec.name) {
            summaries.push((spec.name.clone(), Summary::empty(Stopped::AlreadyAwake)));
        }
    }
    let summary = Summary::total(stopped, summaries);
    match errors.into_iter().reduce(Error::and) {
        None => Ok(summary),
        Some(error) => Err(error.with_summary(summary.failed())),
    }
}

fn blocked_error(handlers: usize) -> Error {
    let message = format!(
        "{handlers} cancelled handler(s) did not stop, because a handler blocks its thread. Move blocking \
         work to Context::blocking, and check Context::is_cancelled there"
    );
    Error::new(ErrorKind::HandlerBlocked, message)
}
