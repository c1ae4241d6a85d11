//! Whatever fails, no more jobs run than the limit, no task starts two, and every slot comes free.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::fleet::{loosest, most_slots};
use super::handler::Input;
use super::history::{Checked, Held, History, ROUNDING, Span, ended_at, group_of, most_at_once, require};
use super::incidents::Kind;
use super::operator::id_of_group;
use super::scenario::FAULTS_END;
use super::settings::{Own, Work};
use crate::handler::names;
use crate::stand_in::execution::{Ending, Execution, Step};
use crate::tests::network::{Effect, Op};
use crate::tests::rig::{EPOCH, secs};

/// As docs/guides/long-jobs.md states it: from a job's end or the last fault, whichever is later.
const SLOT_BOUND: Duration = Duration::from_secs(7 * 60);

pub(super) fn limits_hold(history: &History, tasks: &[Held]) -> Checked {
    for own in history.scenario.settings().activities.iter().filter(|own| own.work != Work::Tasks) {
        let running = running(history, own, tasks);
        let is_within = most_at_once(running.iter().map(|(_, span)| *span)) <= most_slots(history, own)
            && running.iter().all(|(group, _)| is_group_within_limits(history, own, group, &running));
        require!(
            is_within || (own.work == Work::CountedTasks && has_disowned_a_token(history)),
            "more jobs ran than the limit"
        );
        slots_come_free(history, own)?;
        one_job_for_each_try(history, own)?;
    }
    let tokens = history.model.table.by_id.values().filter_map(|item| item.get("token")?.as_str());
    // No sweep follows a task that outlasts the ticks.
    let mut swept = tokens.filter(|token| history.closed_at(token).is_none_or(|closed| closed < history.last_tick()));
    let left = swept.find_map(|token| history.model.task_of(token));
    require!(left.is_none(), "a token was left in the table, of the task {left:?}");
    Ok(())
}

fn is_group_within_limits(history: &History, own: &Own, group: &str, running: &[(String, Span)]) -> bool {
    let Some(deployed) = own.groups else { return true };
    let limits = loosest(history, &id_of_group(own.arn.as_str(), group), deployed, history.began..history.ended);
    let mut spans = Vec::from_iter(running.iter().filter(|(other, _)| other == group).map(|(_, span)| *span));
    spans.sort();
    // A start that is held up on its way arrives close to the next.
    let rate = limits.tasks_per_second.filter(|_| own.work == Work::Jobs && !history.scenario.has_faults());
    let slack = ROUNDING + history.scenario.lateness() * 2;
    let is_spaced = |pair: &[Span]| rate.is_none_or(|rate| pair[1].0 - pair[0].0 + slack >= secs(1.0 / rate));
    spans.windows(2).all(is_spaced) && limits.concurrency.is_none_or(|most| most_at_once(spans.into_iter()) <= most)
}

/// A deferred task whose token the service doesn't know gives its slot up, or it would keep it for good.
fn has_disowned_a_token(history: &History) -> bool {
    let mut calls = history.invocations.iter().flat_map(|invoked| &invoked.calls);
    calls.any(|call| call.op == Op::Heartbeat && call.effect == Effect::Refuse("InvalidToken"))
}

/// Each job with its group. A deferred task's job is over when the task is closed.
fn running(history: &History, own: &Own, tasks: &[Held]) -> Vec<(String, Span)> {
    let executions = history.executions(own.machine("job")).map(|(_, job)| (group_of(job), job.began, ended_at(job)));
    let deferred = |task: &Held| {
        let run = task.run().filter(|run| run.deferred)?;
        Some((task.group.clone(), run.began, history.closed_at(run.token.as_str())))
    };
    let all = executions.chain(tasks.iter().filter(|task| task.own.arn == own.arn).filter_map(deferred));
    all.map(|(group, began, ended)| (group, (began, ended.unwrap_or(history.ended)))).collect()
}

/// A slot that is older than the bound must belong to a job that ran within it.
fn slots_come_free(history: &History, own: &Own) -> Checked {
    let name_of = |job: &Execution| job.arn.rsplit(':').next().unwrap().to_owned();
    let ends: HashMap<_, _> =
        history.executions(own.machine("job")).map(|(_, job)| (name_of(job), ended_at(job))).collect();
    // A job's item is deleted just before its slot is freed.
    let jobs = history.indexes.iter().flat_map(|sample| &sample.jobs);
    let tokens: HashMap<_, _> = jobs.filter_map(|(name, (_, token))| Some((name, token.as_ref()?))).collect();
    let calm = history.began + FAULTS_END + SLOT_BOUND;
    for sample in history.indexes.iter().filter(|sample| sample.activity == own.arn && sample.at >= calm) {
        let since = sample.at - SLOT_BOUND;
        let is_recent = |ended: Option<Instant>| ended.is_none_or(|at| at >= since);
        for (name, (taken, _)) in &sample.jobs {
            let is_in_use = match own.work {
                Work::Jobs => ends.get(name).is_some_and(|ended| is_recent(*ended)),
                _ => tokens.get(name).is_some_and(|token| is_recent(history.closed_at(token))),
            };
            let is_new = history.began + Duration::from_millis(taken - EPOCH) >= since;
            require!(
                is_new || is_in_use,
                "a slot stayed taken after its job's end, at {:?}",
                sample.at - history.began
            );
        }
    }
    Ok(())
}

fn one_job_for_each_try(history: &History, own: &Own) -> Checked {
    let scenario = &history.scenario;
    let may_freeze = scenario.incidents.iter().any(|incident| incident.kind == Kind::Freeze);
    let mut jobs = HashMap::<usize, Vec<&Execution>>::new();
    for (_, job) in history.executions(own.machine("job")) {
        require!(job.ending().is_some(), "a job outlived its task");
        jobs.entry(serde_json::from_str::<Input>(&job.input).unwrap().parent).or_default().push(job);
    }
    for (parent, jobs) in jobs {
        let execution = &history.model.executions[parent];
        let has_failed = |job: &&&Execution| matches!(job.ending(), Some(Ending::Failed { .. } | Ending::TimedOut));
        let failed_jobs = jobs.iter().filter(has_failed).count();
        // A try that fails in any other way has started no job.
        let is_lost = |(_, step): &&(Instant, Step)| match step {
            // One with no name had a job whose output could not be reported, since the key was unusable.
            Step::Failed { error, .. } => error == names::SHUTDOWN || error.is_empty(),
            step => *step == Step::TimedOut,
        };
        let lost_tries = execution.history.iter().filter(is_lost).count();
        require!(jobs.len() <= 1 + failed_jobs + lost_tries, "a task started two jobs, in {}", execution.arn);
        let is_restarted = jobs.len() > 1 + failed_jobs;
        require!(
            !is_restarted || scenario.mishaps > 0.0 || may_freeze,
            "an outage restarted the job of {}",
            execution.arn
        );
        if let Some(Ending::Succeeded { output }) = execution.ending() {
            let is_stolen =
                execution.history.iter().any(|(_, step)| *step == Step::Started { worker: "thief".to_owned() });
            let is_own = serde_json::from_str::<Input>(output).is_ok_and(|output| output.parent == parent);
            require!(is_own || is_stolen, "{} did not get its job's output", execution.arn);
        }
    }
    Ok(())
}
