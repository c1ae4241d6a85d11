//! The promises, held against the calls that were made and the service's own record.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::handler::{Behaviour, Job, Run};
use super::scenario::{FAULTS_END, Limits, Scenario};
use super::world::{History, Invoked};
use super::{fleet, stalls};
use crate::config::PollMode;
use crate::model::Arn;
use crate::service::ServiceFault;
use crate::stand_in::execution::{Ending, Step};
use crate::tests::network::{DENY, Effect, Op, Record};
use crate::tests::rig::secs;

/// Tokio's timers round up to a millisecond.
pub(super) const ROUNDING: Duration = Duration::from_millis(2);

pub(super) type Checked = Result<(), String>;

macro_rules! require {
    ($condition:expr, $($complaint:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($complaint)+));
        }
    };
}

pub(super) use require;

/// A real task that reached one invocation.
pub(super) struct Held<'a> {
    pub(super) activity: &'a Arn,
    pub(super) received: Instant,
    /// When its handler had stopped and its last call had ended.
    pub(super) freed: Instant,
    pub(super) run: Option<&'a Run>,
    is_batched: bool,
    heartbeats: Vec<&'a Record>,
    reports: Vec<&'a Record>,
    /// How the service recorded the end of this try.
    verdict: Option<&'a Step>,
}

impl Held<'_> {
    /// A report may outlast the lease, so for the fleet only its first try counts, and only if that went well.
    pub(super) fn left_its_slot(&self) -> Instant {
        let Some(first) = self.reports.first().filter(|call| call.effect != Effect::Pass) else { return self.freed };
        let ran_until = self.run.filter(|_| !self.is_batched).and_then(|run| run.ended);
        ran_until.map_or(first.began, |ended| ended.max(first.began))
    }
}

pub(super) fn all(history: &History) -> Checked {
    for invoked in &history.invocations {
        let about = |broken| format!("{}, which ended at {:?}, {broken}", invoked.name, invoked.ended - history.began);
        one_invocation(history, invoked).map_err(about)?;
    }
    fleet::limits_hold(history)?;
    executions_end(history)?;
    stalls::none(history)
}

fn one_invocation(history: &History, invoked: &Invoked) -> Checked {
    let (scenario, tasks) = (&history.scenario, held(history, invoked));
    // A frozen process keeps no promise about time.
    for task in tasks.iter().filter(|task| !invoked.is_frozen_between(task.received, task.freed)) {
        one_task(scenario.limits(task.activity), task)?;
        if invoked.result.is_some() {
            not_cut_short(scenario.limits(task.activity), task)?;
        }
    }
    scenario.activities.iter().try_for_each(|own| limits(own, invoked, &tasks))?;
    let Some(result) = &invoked.result else { return Ok(()) };
    let met_faults = invoked.calls.iter().any(|call| call.effect != Effect::Pass);
    require!(result.is_ok() || met_faults || scenario.has_deleted_activity, "failed without a fault: {result:?}");
    nothing_outlives(scenario, invoked)?;
    scenario.activities.iter().try_for_each(|own| stops_claiming(invoked, &tasks, &own.arn))?;
    accounts(invoked, &tasks)
}

pub(super) fn held<'a>(history: &'a History, invoked: &'a Invoked) -> Vec<Held<'a>> {
    let task = |poll: &'a Record| {
        let token = poll.token.as_ref().filter(|_| poll.op == Op::Poll)?;
        let (id, tries) = history.model.task_of(token.as_str())?;
        let execution = Some(&history.model.executions[id]).filter(|it| history.machines.contains(&it.machine.arn))?;
        let mut ends = execution.history.split(|(_, step)| matches!(step, Step::Started { .. }));
        let calls = || invoked.calls.iter().filter(|call| call.op != Op::Poll && call.token.as_ref() == Some(token));
        let (heartbeats, reports) = calls().partition(|call| call.op == Op::Heartbeat);
        let run = invoked.runs.iter().find(|run| run.token == *token);
        // A task that is revoked leaves its batch, whose call goes on for the others.
        let is_batched = history.scenario.limits(poll.resource.as_ref()?).batch_size > 0;
        let ran_until = run.and_then(|run| run.ended).filter(|_| !is_batched);
        let freed = calls().map(|call| call.ended).chain([ran_until, poll.replied]).flatten().max()?;
        let verdict = ends.nth(tries as usize)?.first().map(|(_, step)| step);
        Some(Held {
            activity: poll.resource.as_ref()?,
            received: poll.replied?,
            freed,
            run,
            is_batched,
            heartbeats,
            reports,
            verdict,
        })
    };
    invoked.calls.iter().filter_map(task).collect()
}

fn nothing_outlives(scenario: &Scenario, invoked: &Invoked) -> Checked {
    let end = invoked.ended;
    require!(invoked.deadline.is_none_or(|deadline| end + secs(0.5) <= deadline + ROUNDING), "passed its deadline");
    let longest_poll = if scenario.mode == PollMode::HangUp { secs(0) } else { secs(65) };
    let stop_timeout = longest_poll + secs(1) + scenario.longest_wait + scenario.task_time + scenario.reserve;
    // Freeing the lease is tried for 10 s, and the last try may take 3 s after a pause of 2.
    let stop_timeout = stop_timeout + secs(if scenario.has_table { 18 } else { 0 });
    // A stop may have to wait for the question of whether to drain at all.
    require!(invoked.told_to_stop.is_none_or(|at| end <= at + stop_timeout.max(secs(5.5))), "passed its stop timeout");
    let mut ends = invoked.calls.iter().map(|call| call.ended).chain(invoked.runs.iter().map(|run| run.ended));
    require!(ends.all(|ended| ended.is_some_and(|at| at <= end)), "left a call or a handler running");
    if scenario.mode != PollMode::HangUp {
        let is_dropped = |poll: &Record| poll.replied.is_none() && poll.ended < Some(poll.began + secs(65));
        require!(!invoked.calls.iter().any(|call| call.op == Op::Poll && is_dropped(call)), "hung up on a poll");
        // A process that freezes as it sends a poll finds the poll's time used up when it thaws.
        let timed_out_frozen = |call: &&Record| {
            call.op == Op::Poll && call.replied.is_none() && call.ended.is_some_and(|at| invoked.thaws_at(at))
        };
        let excused = invoked.calls.iter().filter(timed_out_frozen).count();
        require!(invoked.polls_left <= excused, "left {} polls at the service", invoked.polls_left);
    }
    Ok(())
}

fn one_task(own: &Limits, task: &Held) -> Checked {
    // A download counts as the task's own time.
    let time_left = task.run.and_then(|run| run.time_left).unwrap_or(Duration::MAX - ROUNDING);
    require!(
        time_left + ROUNDING >= own.task_time || own.has_bucket,
        "gave a task {time_left:?}, less than its guaranteed time"
    );
    let landed = |op| task.reports.iter().any(|call| call.op == op && call.landed);
    let sent = |op| task.reports.iter().any(|call| call.op == op);
    let succeeded = landed(Op::Success) || (task.verdict == Some(&Step::Succeeded) && sent(Op::Success));
    require!(!(succeeded && sent(Op::Failure)), "sent a failure for a task that had succeeded");

    if own.heartbeat.is_zero() {
        require!(task.heartbeats.is_empty(), "sent a heartbeat, though they are off");
    } else {
        let is_last = |call: &&&Record| matches!(call.fault, Some(ServiceFault::TaskGone | ServiceFault::InvalidToken));
        let closed = task.heartbeats.iter().find(is_last).and_then(|call| call.replied);
        // A cancelled handler may still be cleaning up after its task's report.
        let end = closed.or(task.reports.last().and_then(|call| call.ended)).unwrap_or(task.freed);
        let beats = Vec::from_iter(
            [task.received].into_iter().chain(task.heartbeats.iter().map(|call| call.began)).chain([end]),
        );
        let longest = beats.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or_default();
        require!(longest <= own.heartbeat + ROUNDING, "held a task for {longest:?} without a heartbeat");
    }
    Ok(())
}

/// A handler is not told when its lease will end, so this goes by when it was cancelled.
fn not_cut_short(own: &Limits, task: &Held) -> Checked {
    let is_revoked = task.heartbeats.iter().any(|call| call.fault == Some(ServiceFault::TaskGone));
    let was_told_so = |step: &Step| matches!(step, Step::Failed { cause, .. } if cause.contains("its lease"));
    let Some(run) = task.run.filter(|run| !run.completed && task.verdict.is_some_and(was_told_so)) else {
        return Ok(());
    };
    let ran = run.ended.unwrap_or(task.freed) - run.began;
    require!(
        ran + ROUNDING >= own.task_time || is_revoked || own.has_bucket,
        "ended a task with its lease after {ran:?}"
    );
    Ok(())
}

fn limits(own: &Limits, invoked: &Invoked, tasks: &[Held]) -> Checked {
    let activity = &own.arn;
    let tasks = Vec::from_iter(tasks.iter().filter(|task| task.activity == activity));
    require!(invoked.max_tasks.is_none_or(|most| tasks.len() as u64 <= most), "passed max_tasks");
    let polls = invoked.calls.iter().filter(|call| call.op == Op::Poll && call.resource.as_ref() == Some(activity));
    let polls = Vec::from_iter(polls.filter_map(|poll| Some((poll.began, poll.ended?))));
    let slots = polls.iter().copied().chain(tasks.iter().map(|task| (task.received, task.freed)));
    require!(most_at_once(slots) <= own.concurrency, "passed its concurrency");
    require!(most_at_once(polls.iter().copied()) <= own.max_pollers, "passed its most pollers");
    if let Some(rate) = own.rate {
        let calls =
            tasks.iter().filter_map(|task| Some((task.received, task.run.filter(|run| !run.is_later_in_batch)?.began)));
        // A process that stalls starts the tasks that fell due meanwhile together.
        let starts = Vec::from_iter(calls.filter(|(_, began)| !invoked.thaws_at(*began)));
        let mut began = Vec::from_iter(starts.iter().map(|(_, began)| *began));
        began.sort();
        require!(began.windows(2).all(|pair| pair[1] - pair[0] + ROUNDING >= secs(1.0 / rate)), "passed its rate");
        let waiting = starts.iter().map(|(received, began)| (*received, *began - ROUNDING));
        require!(
            most_at_once(waiting.chain(polls)) as f64 <= rate.max(1.0) * own.batch_size.max(1) as f64,
            "claimed more than a second's worth"
        );
    }
    Ok(())
}

pub(in crate::tests) fn most_at_once(spans: impl Iterator<Item = (Instant, Instant)>) -> usize {
    let mut changes = Vec::from_iter(spans.filter(|(from, to)| from < to).flat_map(|(from, to)| [(from, 1), (to, -1)]));
    changes.sort();
    changes.iter().fold((0, 0), |(open, most), (_, change)| (open + change, most.max(open + change))).1 as usize
}

/// A refusal that every task would meet is the end of that activity's polls, and fails the invocation.
fn stops_claiming(invoked: &Invoked, tasks: &[Held], activity: &Arn) -> Checked {
    let tasks = || tasks.iter().filter(|task| task.activity == activity);
    let denied = |call: &&Record| call.effect == DENY && call.replied.is_some();
    let by_heartbeat =
        tasks().flat_map(|task| task.heartbeats.iter().copied().filter(denied)).filter_map(|call| call.replied);
    let by_report = tasks().filter(|task| task.reports.iter().any(denied)).map(|task| task.freed);
    let Some(since) = by_heartbeat.chain(by_report).min() else { return Ok(()) };
    let is_later_poll =
        |call: &Record| call.op == Op::Poll && call.resource.as_ref() == Some(activity) && call.began > since;
    require!(!invoked.calls.iter().any(is_later_poll), "claimed on after a denial");
    require!(matches!(invoked.result, Some(Err(_))), "met a denial and did not fail");
    Ok(())
}

/// The summary's field for a task, and whether the task is also unconfirmed.
fn outcome(task: &Held) -> (&'static str, bool) {
    let Some(last) = task.reports.last() else {
        let closed = task
            .heartbeats
            .iter()
            .find(|call| call.fault == Some(ServiceFault::TaskGone))
            .and_then(|call| call.replied);
        let is_deferred = |run: &Run| run.deferred && closed.is_none_or(|at| run.ended <= Some(at) && !task.is_batched);
        return (if task.run.is_some_and(is_deferred) { "deferred" } else { "revoked" }, false);
    };
    let as_sent = if last.op == Op::Success { "succeeded" } else { "failed" };
    let is_unclear = |call: &&Record| {
        call.replied.is_none() || matches!(call.fault, Some(ServiceFault::Uncertain | ServiceFault::NoReply))
    };
    // A report that is refused for what it carries gives way to another.
    let is_replaced = |call: &&Record| matches!(call.fault, Some(ServiceFault::Rejected | ServiceFault::KeyUnusable));
    let attempts = task.reports.rsplit(is_replaced).next().unwrap_or_default();
    match last.fault {
        None if last.replied.is_some() => (as_sent, false),
        Some(ServiceFault::TaskGone | ServiceFault::InvalidToken) if attempts.iter().any(is_unclear) => (as_sent, true),
        Some(ServiceFault::TaskGone | ServiceFault::InvalidToken) => ("revoked", false),
        _ => ("unreported", false),
    }
}

fn accounts(invoked: &Invoked, tasks: &[Held]) -> Checked {
    let summary = json!(invoked.summary());
    let count = |field: &str| summary[field].as_u64().unwrap_or(0) as usize;
    let fields = [
        ("succeeded", "Succeeded"),
        ("failed", "Failed"),
        ("revoked", "Revoked"),
        ("unreported", "Unreported"),
        ("deferred", "Deferred"),
    ];
    let sum: usize = fields.iter().map(|(field, _)| count(field)).sum();
    require!([sum, count("received")] == [tasks.len(); 2], "received {} tasks and says {summary}", tasks.len());
    require!(invoked.runs.len() <= tasks.len(), "ran a handler for a marker, or twice for a task");
    require!(count("polls") == invoked.calls.iter().filter(|call| call.op == Op::Poll).count(), "miscounted its polls");
    let metrics = Vec::from_iter(invoked.metrics.iter().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    for (field, metric) in fields.into_iter().chain([("releases", "Releases")]) {
        let had = tasks.iter().filter(|task| outcome(task).0 == field).count();
        require!(count(field) == had || field == "releases", "had {had} tasks {field} and says {summary}");
        let written: u64 = metrics.iter().filter_map(|line| line[metric].as_u64()).sum();
        let busy = summary["activities"].as_object().into_iter().flatten().filter(|(_, own)| own["received"] != 0);
        require!(
            written == busy.filter_map(|(_, own)| own[field].as_u64()).sum::<u64>(),
            "wrote {written} for {metric} and says {summary}"
        );
    }
    for (task, (field, is_unconfirmed)) in tasks.iter().map(|task| (task, outcome(task))) {
        let agrees = matches!(
            (field, task.verdict),
            ("succeeded", Some(Step::Succeeded)) | ("failed", Some(Step::Failed { .. }))
        );
        require!(
            agrees || is_unconfirmed || !["succeeded", "failed"].contains(&field),
            "is sure of a task {field} in vain"
        );
    }
    let unconfirmed = tasks.iter().filter(|task| outcome(task).1).count();
    require!(count("unconfirmed") == unconfirmed, "had {unconfirmed} tasks unconfirmed and says {summary}");
    let timed_out = |poll: &Record| poll.replied.is_none() && poll.ended >= Some(poll.began + secs(65));
    let lost = invoked
        .calls
        .iter()
        .filter(|call| call.op == Op::Poll && (call.fault == Some(ServiceFault::NoReply) || timed_out(call)));
    require!(count("lost_polls") == lost.count(), "miscounted its lost polls in {summary}");
    require!(
        count("unreported") == 0 || matches!(invoked.result, Some(Err(_))),
        "left a task unreported and did not fail"
    );
    Ok(())
}

fn executions_end(history: &History) -> Checked {
    let scenario = &history.scenario;
    // By then the invocations that met a fault, and the polls that killed ones left, are over.
    let calm = if scenario.has_faults() { FAULTS_END + scenario.timeout + secs(200) } else { secs(0) };
    for execution in history.model.executions.iter().filter(|it| history.machines.contains(&it.machine.arn)) {
        let (name, steps) = (&execution.arn, &execution.history);
        require!(execution.ending().is_some(), "{name} never ended: {steps:?}");
        // Without heartbeats, the state's HeartbeatSeconds bounds a task.
        let own = scenario.limits(&execution.machine.definition.task.as_ref().unwrap().activity);
        let longest = own.task_time.min(if own.heartbeat.is_zero() { secs(28) } else { Duration::MAX });
        let fits = |job: Job| job.behaviour == Behaviour::Succeed && job.length + ROUNDING < longest;
        // A batch is as slow as its slowest task, and fails with any that panics.
        let must_succeed =
            own.batch_size <= 1 && scenario.mode != PollMode::HangUp && execution.began - history.began >= calm;
        if must_succeed && serde_json::from_str(&execution.input).is_ok_and(fits) {
            let at_first_try = steps.len() == 3 && matches!(execution.ending(), Some(Ending::Succeeded { .. }));
            // A task may wait for the vendor's pace, and without heartbeats its state gives up on it meanwhile.
            let timed_out_waiting = own.heartbeat.is_zero()
                && matches!(steps.get(2), Some((at, Step::TimedOut)) if was_throttled_before(history, *at));
            require!(at_first_try || timed_out_waiting, "{name} met no fault, and yet: {steps:?}");
        }
    }
    Ok(())
}

/// Within the hour for which a pace is kept.
fn was_throttled_before(history: &History, moment: Instant) -> bool {
    let mut steps = history.model.executions.iter().flat_map(|execution| &execution.history);
    steps.any(|(at, step)| {
        matches!(step, Step::Failed { cause, .. } if cause == "asked to wait")
            && *at <= moment
            && moment - *at <= secs(3_600)
    })
}
