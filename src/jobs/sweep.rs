//! One invocation's visits to open jobs. A wake-up visits the job that has ended, and a sweep visits them all.
//!
//! A sweep needs no lease, so it still runs during a pause or after the lease's holder has crashed. Every visit is safe
//! to repeat.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::{error, warn};

use super::items::{Index, call_seq};
use super::quota::{QuotaShare, SHORTEST_SWEEP_GAP, Visits};
use super::visit::{JobStatus, Visit};
use super::{OpenJobs, SweepContext};
use crate::config::{ActivitySpec, LivePolicy};
use crate::lease::{Millis, stored};
use crate::model::{Changes, Error, Lifetime, Summary, before};
use crate::service::{CallFailed, Calls};
use crate::telemetry::Metrics;

/// Where it is smallest, the quota for StopExecution is 500, and then 25 a second.
const STOPS_PER_DESCRIBE: usize = 2;
/// At 20 ms a call, that is 250 heartbeats a second, of the 300 that the quota refills.
const VISITS_AT_ONCE: usize = 10;
const LONGEST_SWEEP: Duration = Duration::from_secs(30);
const SHORTEST_SWEEP: Duration = Duration::from_secs(10);
/// An invocation that drains for a long time sweeps too, because it may be keeping the scheduled invocations from
/// running.
const INVOCATION_SWEEP_INTERVAL: Duration = Duration::from_secs(90);
/// The last quarter of a sweep's time is kept for freeing the slots.
const FREEING_TIME_DIVISOR: u32 = 4;
/// A wake-up that can't get quota for its DescribeExecution call in this time leaves its job to the next sweep.
const TIME_FOR_QUOTA: Duration = Duration::from_secs(8);
const BEFORE_DEADLINE: Duration = Duration::from_secs(1);
/// DescribeExecution may lag behind the event that says that a job has ended.
const ATTEMPTS_PER_WAKE_UP: u32 = 3;
const BETWEEN_ATTEMPTS: Duration = Duration::from_secs(1);

pub(crate) struct Sweeper {
    context: SweepContext,
    pub(crate) activities: Vec<Arc<OpenJobs>>,
    /// How many jobs have ended, by their activity's name.
    ended: Mutex<BTreeMap<String, u64>>,
    first_error: Mutex<Option<Error>>,
}

impl Sweeper {
    pub(crate) fn new(context: SweepContext, specs: Vec<(Arc<ActivitySpec>, LivePolicy)>, changes: &Changes) -> Self {
        let open = |(spec, policy)| OpenJobs::new(spec, policy, context.table.clone(), context.clock, changes.clone());
        let activities = specs.into_iter().map(open).collect();
        Self { context, activities, ended: Mutex::default(), first_error: Mutex::default() }
    }

    /// Visits the open jobs of each activity that is due a sweep, for at most this long.
    pub(crate) async fn sweep(&self, time: Duration) {
        let calls = self.calls(time);
        let sweep = async |jobs: &Arc<OpenJobs>| {
            if let Err(failed) = self.sweep_activity(jobs, calls).await {
                self.record_error(jobs, index_error(jobs, failed));
            }
        };
        // These run concurrently, so that one slow activity doesn't use up the others' time.
        futures_util::future::join_all(self.activities.iter().map(sweep)).await;
    }

    /// Sweeps now and then, until the drain `is_over`. A sweep that has begun is finished.
    pub(crate) async fn keep_sweeping(&self, is_over: &CancellationToken) {
        let interval = match self.context.lifetime {
            Lifetime::LongRunning => Duration::from_millis(SHORTEST_SWEEP_GAP),
            Lifetime::Invocation { .. } => INVOCATION_SWEEP_INTERVAL,
        };
        while is_over.run_until_cancelled(sleep(interval)).await.is_some() {
            // A sweep that the deadline cuts short would fail the invocation, and the next scheduled invocation sweeps
            // anyway.
            if self.calls(LONGEST_SWEEP).end >= Instant::now() + SHORTEST_SWEEP {
                self.sweep(LONGEST_SWEEP).await;
            }
        }
    }

    /// Visits the job with this name, after an event has said that its execution ended. On a temporary problem, such as
    /// the quota running out when many jobs end together, the job is left to the next sweep.
    pub(crate) async fn visit_ended(&self, jobs: &OpenJobs, name: &str, time: Duration) {
        let calls = self.calls(time);
        for _ in 0..ATTEMPTS_PER_WAKE_UP {
            match self.visit_one(jobs, name, calls).await {
                Ok(Some(JobStatus::StillOpen)) if Instant::now() + BETWEEN_ATTEMPTS < calls.end => {
                    sleep(BETWEEN_ATTEMPTS).await
                }
                Ok(Some(status)) => return self.record(jobs, vec![Ok(status)]),
                Ok(None) => return,
                Err(error) if error.may_pass() => {
                    return warn!(
                        activity = jobs.spec.name,
                        "a job is left until the next check of the open jobs: {error}"
                    );
                }
                Err(error) => return self.record_error(jobs, error),
            }
        }
    }

    /// Returns `None` if the quota is used up, or if the job is not open.
    async fn visit_one(&self, jobs: &OpenJobs, name: &str, calls: Calls) -> Result<Option<JobStatus>, Error> {
        let SweepContext { table, clock, .. } = &self.context;
        let failed = |failed: CallFailed| index_error(jobs, failed);
        let briefly = Calls { end: calls.end.min(Instant::now() + TIME_FOR_QUOTA), ..calls };
        let take = |visits: &mut Visits| visits.take(1, QuotaShare::among(self.activities.len()), clock.now());
        let (_, taken) =
            stored::edit(&**table, &Visits::id(&jobs.spec.arn), briefly, None, take).await.map_err(failed)?;
        if taken == 0 {
            return Ok(None);
        }
        let Some(since) = jobs.read_index(calls).await.map_err(failed)?.jobs.get(name).copied() else {
            return Ok(None);
        };
        let context = &self.context;
        let status = Visit { context, jobs, calls, name, since, may_describe: true, may_stop: false }.run().await?;
        if !matches!(status, JobStatus::StillOpen) {
            jobs.free_slots(calls, &[name]).await.map_err(failed)?;
        }
        Ok(Some(status))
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
        let lifetime = self.context.lifetime;
        let end = Instant::now() + time.min(LONGEST_SWEEP);
        Calls { lifetime, end: lifetime.deadline().map_or(end, |deadline| end.min(before(deadline, BEFORE_DEADLINE))) }
    }

    async fn sweep_activity(&self, jobs: &OpenJobs, calls: Calls) -> Result<(), CallFailed> {
        let index = jobs.read_index(calls).await?;
        if index.jobs.is_empty() {
            return Ok(());
        }
        let Some((order, describes)) = self.claim_sweep(jobs, &index, calls).await? else { return Ok(()) };
        let for_visits = Calls { end: calls.end - (calls.end - Instant::now()) / FREEING_TIME_DIVISOR, ..calls };
        let context = &self.context;
        let mut visits = Vec::new();
        for (position, (name, since)) in order.into_iter().enumerate() {
            let may_describe = position < describes;
            let may_stop = position < describes * STOPS_PER_DESCRIBE;
            let visit = Visit { context, jobs, calls: for_visits, name, since, may_describe, may_stop };
            visits.push(async move {
                (name, if context.stop.is_signalled() { Ok(JobStatus::StillOpen) } else { visit.run().await })
            });
        }
        let visits: Vec<_> = stream::iter(visits).buffer_unordered(VISITS_AT_ONCE).collect().await;
        let ended =
            visits.iter().filter(|(_, status)| matches!(status, Ok(JobStatus::Closed | JobStatus::Ended { .. })));
        let freed = jobs.free_slots(calls, &Vec::from_iter(ended.map(|(name, _)| *name))).await;
        self.record(jobs, visits.into_iter().map(|(_, status)| status).collect());
        match freed {
            // The table has just answered these visits. A busy index can refuse one write after another all the same.
            Err(failed) if failed.error.is_transient() => {
                warn!(
                    activity = jobs.spec.name,
                    "some slots stay taken until the next check of the open jobs: {failed}"
                );
                Ok(())
            }
            freed => freed,
        }
    }

    /// Claims the next sweep, if one is due. Returns the jobs in the order to visit them, and how many
    /// DescribeExecution calls the quota allows.
    async fn claim_sweep<'a>(
        &self,
        jobs: &OpenJobs,
        index: &'a Index,
        calls: Calls,
    ) -> Result<Option<(Order<'a>, usize)>, CallFailed> {
        let SweepContext { table, clock, .. } = &self.context;
        let share = QuotaShare::among(self.activities.len());
        // If the reply to the write is lost, this id lets the retry recognise its own claim.
        let own_id = format!("{:016x}", fastrand::u64(..));
        let mut claimed = None;
        let claim = |visits: &mut Visits| {
            let now = clock.now();
            if visits.swept_by == own_id || visits.next_sweep > now {
                return;
            }
            let mut order = order_after(&visits.swept_to, index);
            let describes = visits.take(order.len(), share, now);
            visits.swept_by.clone_from(&own_id);
            visits.next_sweep = now + SHORTEST_SWEEP_GAP.max(share.gap * share.burst.min(order.len()) as Millis);
            order[..describes].last().inspect(|(name, _)| (*name).clone_into(&mut visits.swept_to));
            // The circuit breaker counts failures in the order in which their jobs started, so visiting them in that
            // order opens it soonest.
            order[..describes].sort_by_key(|(name, since)| call_seq(name, *since));
            claimed = Some((order, describes));
        };
        let (visits, ()) = stored::edit(&**table, &Visits::id(&jobs.spec.arn), calls, None, claim).await?;
        Ok(claimed.filter(|_| visits.swept_by == own_id))
    }

    fn record(&self, jobs: &OpenJobs, visits: Vec<Result<JobStatus, Error>>) {
        let mut metrics = Metrics::new(self.context.metrics.clone(), jobs.spec.arn.clone());
        let total = visits.len();
        let mut errors = Vec::new();
        for visit in visits {
            match visit {
                Ok(JobStatus::StillOpen) => continue,
                Ok(JobStatus::Closed) => {}
                Ok(JobStatus::Ended { delivery, duration }) => {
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
        // If only some visits met a temporary error, the next sweep retries them in time for their heartbeats.
        match errors.into_iter().min_by_key(Error::may_pass) {
            Some(error) if error.may_pass() && failed < total => {
                warn!(
                    activity = jobs.spec.name,
                    "{failed} job(s) are left until the next check of the open jobs: {error}"
                );
            }
            Some(error) => self.record_error(jobs, error),
            None => {}
        }
    }

    /// Keeps the first error, which will fail the invocation. A long-running worker has no invocation to fail, so it
    /// logs the error.
    fn record_error(&self, jobs: &OpenJobs, error: Error) {
        match self.context.lifetime {
            Lifetime::LongRunning => error!(activity = jobs.spec.name, errorType = ?error.kind(), "{error}"),
            Lifetime::Invocation { .. } => drop(self.first_error.lock().get_or_insert(error)),
        }
    }
}

fn index_error(jobs: &OpenJobs, failed: CallFailed) -> Error {
    failed.into_error(&format!("the open jobs of {}", jobs.spec.name))
}

/// Jobs, each with the time at which it took its slot.
type Order<'a> = Vec<(&'a str, Millis)>;

/// All jobs by name, starting after `last_read` and wrapping around, so that each is read eventually.
fn order_after<'a>(last_read: &str, index: &'a Index) -> Order<'a> {
    let mut order = Vec::from_iter(index.jobs.iter().map(|(name, since)| (name.as_str(), *since)));
    let read_last_time = order.partition_point(|(name, _)| *name <= last_read);
    order.rotate_left(read_last_time);
    order
}
