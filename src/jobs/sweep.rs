//! One invocation's visits to open jobs: to the one whose end has woken it, or to all in a sweep.
//!
//! A sweep needs no lease, so it goes on during a pause and beside a dead holder. Every visit is safe to repeat.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{error, warn};

use super::OpenJobs;
use super::calls::{CallFailed, Calls};
use super::items::Index;
use super::visit::{Found, Visit};
use crate::config::ActivitySpec;
use crate::lease::{Clock, Millis, Table};
use crate::model::{Changes, Error, Lifetime, Stop, Summary, before};
use crate::service::{Executions, Service};
use crate::telemetry::{Metrics, MetricsSink};

/// Where it is smallest, the quota for DescribeExecution is a burst of 250 and then 10 a second. All of a
/// worker's sweeps take under a third of both: this many in a burst, and one for each `DESCRIBE_GAP` after it.
const DESCRIBES_PER_SWEEP: usize = 80;
const DESCRIBE_GAP: Millis = 375;
/// That for StopExecution is 500, and then 25 a second.
const STOPS_PER_DESCRIBE: usize = 2;
const SHORTEST_SWEEP_GAP: Millis = 5_000;
/// At 20 ms a call, that is 250 heartbeats a second, of the 300 that the quota refills.
const VISITS_AT_ONCE: usize = 10;
const LONGEST_SWEEP: Duration = Duration::from_secs(30);
/// An invocation that drains for long sweeps too, in case it keeps the ticks from running.
const INVOCATION_SWEEP_INTERVAL: Duration = Duration::from_secs(90);
const BEFORE_DEADLINE: Duration = Duration::from_secs(1);
/// DescribeExecution may lag behind the event that says that a job has ended.
const LOOKS_AFTER_A_WAKE_UP: u32 = 3;
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

/// What the host supplies.
pub(crate) struct Surroundings {
    pub(crate) service: Arc<dyn Service>,
    pub(crate) executions: Arc<dyn Executions>,
    pub(crate) table: Arc<dyn Table>,
    pub(crate) clock: Clock,
    pub(crate) lifetime: Lifetime,
    pub(crate) stop: Stop,
    pub(crate) metrics: Option<(String, MetricsSink)>,
}

pub(crate) struct Sweeper {
    surroundings: Surroundings,
    pub(crate) activities: Vec<Arc<OpenJobs>>,
    /// How many jobs have ended, by their activity's name.
    ended: Mutex<BTreeMap<String, u64>>,
    first_error: Mutex<Option<Error>>,
}

impl Sweeper {
    pub(crate) fn new(surroundings: Surroundings, specs: Vec<Arc<ActivitySpec>>, changes: &Changes) -> Self {
        let open = |spec| OpenJobs::new(spec, surroundings.table.clone(), surroundings.clock, changes.clone());
        let activities = specs.into_iter().map(open).collect();
        Self { surroundings, activities, ended: Mutex::default(), first_error: Mutex::default() }
    }

    /// Visits the open jobs of each activity that is due a sweep, for at most this long.
    pub(crate) async fn sweep(&self, time: Duration) {
        let calls = self.calls(time);
        let sweep = async |jobs: &Arc<OpenJobs>| {
            if let Err(failed) = self.sweep_activity(jobs, calls).await {
                self.note_index_error(jobs, failed);
            }
        };
        // Side by side, so that one activity's trouble doesn't use up the others' time.
        futures_util::future::join_all(self.activities.iter().map(sweep)).await;
    }

    /// Sweeps now and then, until the drain `is_over`. A sweep that has begun is finished.
    pub(crate) async fn keep_sweeping(&self, is_over: &CancellationToken) {
        let interval = match self.surroundings.lifetime {
            Lifetime::LongRunning => Duration::from_millis(SHORTEST_SWEEP_GAP),
            Lifetime::Invocation { .. } => INVOCATION_SWEEP_INTERVAL,
        };
        while is_over.run_until_cancelled(sleep(interval)).await.is_some() {
            self.sweep(LONGEST_SWEEP).await;
        }
    }

    /// Visits the job with this name, whose execution is said to have ended.
    pub(crate) async fn visit_ended(&self, jobs: &OpenJobs, name: &str, time: Duration) {
        let calls = self.calls(time);
        let since = match jobs.read_index(calls).await {
            Ok(index) => index.jobs.get(name).copied(),
            Err(failed) => return self.note_index_error(jobs, failed),
        };
        let Some(since) = since else { return };
        let surroundings = &self.surroundings;
        let visit = Visit { surroundings, jobs, calls, name, since, may_describe: true, may_stop: false };
        let mut found = visit.make().await;
        for _ in 1..LOOKS_AFTER_A_WAKE_UP {
            if matches!(found, Ok(Found::StillOpen)) && Instant::now() + BETWEEN_LOOKS < calls.end {
                sleep(BETWEEN_LOOKS).await;
                found = visit.make().await;
            }
        }
        self.record(jobs, vec![found]);
    }

    /// Adds the jobs that have ended to the invocation's result, and any error that kept one open.
    pub(crate) fn add_to(&self, result: Result<Summary, Error>) -> Result<Summary, Error> {
        let ended = self.ended.lock();
        let with_jobs = |summary: &Summary| summary.clone().with_jobs_ended(&ended);
        let summary = result.as_ref().map_or_else(Error::summary, Some).map(with_jobs);
        let errors = result.as_ref().err().cloned().into_iter().chain(self.first_error.lock().take());
        match (errors.reduce(Error::and), summary) {
            (Some(error), Some(summary)) => Err(error.with_summary(summary.failed())),
            (None, Some(summary)) => Ok(summary),
            (error, None) => error.map_or(result, Err),
        }
    }

    fn calls(&self, time: Duration) -> Calls {
        let lifetime = self.surroundings.lifetime;
        let end = Instant::now() + time.min(LONGEST_SWEEP);
        Calls { lifetime, end: lifetime.deadline().map_or(end, |deadline| end.min(before(deadline, BEFORE_DEADLINE))) }
    }

    async fn sweep_activity(&self, jobs: &OpenJobs, calls: Calls) -> Result<(), CallFailed> {
        let index = jobs.read_index(calls).await?;
        let now = self.surroundings.clock.now();
        if index.jobs.is_empty() || index.next_sweep > now {
            return Ok(());
        }
        let describes = (DESCRIBES_PER_SWEEP / self.activities.len()).clamp(1, index.jobs.len());
        let gap = DESCRIBE_GAP * (describes * self.activities.len()) as Millis;
        let order = after_last_sweep(&index);
        // By this it knows its own claim, if the reply to that is lost.
        let own_id = format!("{:016x}", RandomState::new().hash_one(()));
        let claim = |current: &mut Index| {
            if current.swept_by == index.swept_by {
                current.swept_by.clone_from(&own_id);
                current.next_sweep = now + gap.max(SHORTEST_SWEEP_GAP);
                current.swept_to.clone_from(order[describes - 1].0);
            }
            current.swept_by == own_id
        };
        if !jobs.edit_index(calls, |_| None, claim).await? {
            return Ok(());
        }
        let mut visits = Vec::new();
        for (place, (name, since)) in order.into_iter().enumerate() {
            let may_describe = place < describes;
            let may_stop = place < describes * STOPS_PER_DESCRIBE;
            let visit = Visit { surroundings: &self.surroundings, jobs, calls, name, since, may_describe, may_stop };
            visits.push(async move {
                if self.surroundings.stop.is_signalled() { Ok(Found::StillOpen) } else { visit.make().await }
            });
        }
        self.record(jobs, stream::iter(visits).buffer_unordered(VISITS_AT_ONCE).collect().await);
        Ok(())
    }

    fn record(&self, jobs: &OpenJobs, visits: Vec<Result<Found, Error>>) {
        let mut metrics = Metrics::new(self.surroundings.metrics.clone(), jobs.spec.arn.clone());
        let total = visits.len();
        let mut errors = Vec::new();
        for visit in visits {
            match visit {
                Ok(Found::StillOpen) => continue,
                Ok(Found::Closed) => {}
                Ok(Found::Ended { delivery, duration }) => {
                    metrics.task_ended(delivery.outcome, delivery.is_requeued(), duration, Instant::now());
                }
                Err(error) => {
                    errors.push(error);
                    continue;
                }
            }
            *self.ended.lock().entry(jobs.spec.name.clone()).or_default() += 1;
        }
        metrics.flush();
        let failed = errors.len();
        // The next sweep mends a passing fault of some jobs, in time for their heartbeats.
        match errors.into_iter().min_by_key(Error::may_pass) {
            Some(error) if error.may_pass() && failed < total => {
                warn!(activity = jobs.spec.name, "{failed} job(s) are left to the next sweep: {error}");
            }
            Some(error) => self.note_error(jobs, error),
            None => {}
        }
    }

    fn note_index_error(&self, jobs: &OpenJobs, failed: CallFailed) {
        self.note_error(jobs, failed.into_error(&format!("the open jobs of {}", jobs.spec.name)));
    }

    /// It fails an invocation. A long-running worker has no other way to say it than the log.
    fn note_error(&self, jobs: &OpenJobs, error: Error) {
        match self.surroundings.lifetime {
            Lifetime::LongRunning => error!(activity = jobs.spec.name, errorType = ?error.kind(), "{error}"),
            Lifetime::Invocation { .. } => drop(self.first_error.lock().get_or_insert(error)),
        }
    }
}

/// All jobs with their times, from the first that the last sweep did not read.
fn after_last_sweep(index: &Index) -> Vec<(&String, Millis)> {
    let mut order = Vec::from_iter(index.jobs.iter().map(|(name, since)| (name, *since)));
    let read_last_time = order.partition_point(|(name, _)| **name <= index.swept_to);
    order.rotate_left(read_last_time);
    order
}
