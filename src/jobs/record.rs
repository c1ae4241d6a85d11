//! Records a job's outcome with its task's limiters. They are in the table, where the holder will find the change.

use super::items::Job;
use super::open::OpenJobs;
use crate::admission::{EndedJob, Outcome, Verdict, record_job_of_activity, record_job_of_named_limit};
use crate::config::LimitSpec;
use crate::lease::{CallSeq, Item, stored};
use crate::service::{CallFailed, Calls};

/// Says how a failure is to be reported. It is safe to repeat.
pub(super) async fn record_outcome(
    jobs: &OpenJobs,
    seq: CallSeq,
    job: &Job,
    outcome: &Outcome,
    calls: Calls,
) -> Result<Verdict, CallFailed> {
    let OpenJobs { spec, table, clock, policy, .. } = jobs;
    let ended = EndedJob { seq, input: job.input, group: job.group.as_ref(), outcome };
    let mut news = None;
    let for_activity = |item: &mut Item| {
        let (verdict, for_named_limit) =
            record_job_of_activity(&mut item.back_pressure, spec, &policy.get(), &jobs.all(), &ended, clock.read());
        // After a write whose reply was lost, the job is no news the second time.
        news = for_named_limit.or(news.take());
        verdict
    };
    let (_, verdict) = stored::edit(&**table, spec.arn.as_str(), calls, None, for_activity).await?;
    if let (Some(name), Some(throttle @ Outcome::Throttled { .. })) = (&spec.limit, &news) {
        let for_named_limit =
            |item: &mut Item| record_job_of_named_limit(&mut item.back_pressure.scope, seq, throttle, clock.read());
        stored::edit(&**table, &LimitSpec::id_of(name), calls, None, for_named_limit).await?;
    }
    Ok(verdict)
}
