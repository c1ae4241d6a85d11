//! Tells a job's outcome to its task's limiters. They are in the table, where the holder will find the change.

use super::items::Job;
use super::open::OpenJobs;
use crate::admission::{Limiter, Outcome, Verdict};
use crate::config::{LimitSpec, Limits};
use crate::lease::{Item, Place, stored};
use crate::service::{CallFailed, Calls};

/// Says how a failure is to be reported. It is safe to repeat.
pub(super) async fn tell_limiters(
    jobs: &OpenJobs,
    place: Place,
    job: &Job,
    outcome: &Outcome,
    calls: Calls,
) -> Result<Verdict, CallFailed> {
    let OpenJobs { spec, table, clock, .. } = jobs;
    let mut news = None;
    let tell_own = |item: &mut Item| {
        let now = clock.read();
        let mut own = Limiter::of_activity(spec, now);
        own.follow_policy(&jobs.policy.get());
        own.state = std::mem::take(&mut item.back_pressure);
        own.open_jobs = jobs.places(None);
        let mut group = job.group.as_ref().filter(|_| spec.groups.is_some()).map(|key| {
            let mut limiter = own.for_group(&key.name, spec.group_limits(), own.state.groups.state_of(key.digest), now);
            limiter.open_jobs = jobs.places(Some(key.digest));
            (key, limiter)
        });
        let told = group.as_mut().map(|(key, limiter)| (key.digest, limiter));
        news = own.hear_of_job(outcome, place, job.input, told, now).or(news.take());
        if let Some((key, limiter)) = &group {
            own.state.groups.store(key, &limiter.state, now.wall);
        }
        let verdict = own.verdict(outcome, group.as_ref().map(|(_, limiter)| limiter));
        item.back_pressure = own.state;
        verdict
    };
    let (_, verdict) = stored::edit(&**table, spec.arn.as_str(), calls, None, tell_own).await?;
    if let (Some(name), Some(throttle @ Outcome::Throttled { .. })) = (&spec.limit, &news) {
        let tell_shared = |item: &mut Item| {
            let mut shared = Limiter::shared(name, Limits::default(), clock.read());
            shared.state = std::mem::take(&mut item.back_pressure);
            shared.hear_of_job(throttle, place, None, None, clock.read());
            item.back_pressure = shared.state;
        };
        stored::edit(&**table, &LimitSpec::id_of(name), calls, None, tell_shared).await?;
    }
    Ok(verdict)
}
