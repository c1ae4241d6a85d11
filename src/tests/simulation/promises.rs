//! What each invocation promises, held against the calls that it made and the service's own record.

use serde_json::{Value, json};

use super::fleet::loosest;
use super::handler::Run;
use super::history::{Checked, Held, History, Invoked, ROUNDING, most_at_once, require};
use super::rates::Meter;
use super::settings::{Own, Work};
use crate::config::PollMode;
use crate::model::Arn;
use crate::service::ServiceFault;
use crate::stand_in::execution::Step;
use crate::tests::network::{DENY, Op, Record};
use crate::tests::rig::secs;

pub(super) fn hold(history: &History, invoked: &Invoked, tasks: &[Held]) -> Checked {
    let settings = &invoked.settings;
    // A frozen process keeps no promise about time.
    for task in tasks.iter().filter(|task| !invoked.is_frozen_between(task.received, task.freed)) {
        one_task(task.own, task)?;
        if invoked.result.is_some() {
            not_cut_short(task.own, task)?;
        }
    }
    settings.activities.iter().try_for_each(|own| limits(history, own, invoked, tasks))?;
    table_takes_its_calls(invoked)?;
    let Some(result) = &invoked.result else { return Ok(()) };
    let may_fail = invoked.met_faults() || settings.has_deleted_activity;
    require!(result.is_ok() || may_fail, "failed without a fault: {result:?}");
    nothing_outlives(invoked)?;
    settings.activities.iter().try_for_each(|own| stops_claiming(invoked, tasks, &own.arn))?;
    accounts(invoked, tasks)
}

fn table_takes_its_calls(invoked: &Invoked) -> Checked {
    let is_invalid = |call: &Record| call.op == Op::TableWrite && call.fault == Some(ServiceFault::Rejected);
    require!(!invoked.calls.iter().any(is_invalid), "wrote an item that the table refuses");
    require!(invoked.largest_wake_up <= 1_024, "wrote {} bytes to count a wake-up", invoked.largest_wake_up);
    Ok(())
}

fn nothing_outlives(invoked: &Invoked) -> Checked {
    let (settings, end) = (&invoked.settings, invoked.ended);
    // Half a second is kept for the reply, and a slow host may use some of that.
    let for_reply = secs(0.5) - invoked.lateness - ROUNDING;
    require!(invoked.deadline.is_none_or(|deadline| end + for_reply <= deadline), "passed its deadline");
    let longest_poll = if settings.mode == PollMode::HangUp { secs(0) } else { secs(65) };
    let stop_timeout = longest_poll + secs(1) + settings.longest_wait() + settings.task_time() + settings.reserve;
    // Freeing the lease is tried for 10 s, and the last try may take 3 s after a pause of 2.
    let stop_timeout = stop_timeout + secs(if settings.has_table { 18 } else { 0 });
    // A sweep that has begun is finished.
    let stop_timeout = stop_timeout + secs(if settings.has_jobs() { 30 } else { 0 });
    // A stop may have to wait for the question of whether to drain at all.
    require!(invoked.told_to_stop.is_none_or(|at| end <= at + stop_timeout.max(secs(5.5))), "passed its stop timeout");
    let mut ends = invoked.calls.iter().map(|call| call.ended).chain(invoked.runs.iter().map(|run| run.ended));
    require!(ends.all(|ended| ended.is_some_and(|at| at <= end)), "left a call or a handler running");
    if settings.mode != PollMode::HangUp {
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

fn one_task(own: &Own, task: &Held) -> Checked {
    let time_left = task.run().and_then(|run| run.time_left).unwrap_or(own.task_time);
    // No worker can keep a stall from taking some of a task's time, just before its start or just after.
    require!(
        time_left + task.invoked.lateness + ROUNDING >= own.task_time || own.prepares_tasks(),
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
        require!(
            longest <= own.heartbeat + task.invoked.lateness + ROUNDING,
            "held a task for {longest:?} without a heartbeat"
        );
    }
    Ok(())
}

/// A handler is not told when its lease will end, so this goes by when it was cancelled.
fn not_cut_short(own: &Own, task: &Held) -> Checked {
    let is_revoked = task.heartbeats.iter().any(|call| call.fault == Some(ServiceFault::TaskGone));
    let was_told_so = |step: &Step| matches!(step, Step::Failed { cause, .. } if cause.contains("its lease"));
    let Some(run) = task.run().filter(|run| !run.completed && task.verdict.is_some_and(was_told_so)) else {
        return Ok(());
    };
    let ran = run.ended.unwrap_or(task.freed) - run.began;
    require!(
        ran + ROUNDING >= own.task_time || is_revoked || own.prepares_tasks(),
        "ended a task with its lease after {ran:?}"
    );
    Ok(())
}

fn limits(history: &History, own: &Own, invoked: &Invoked, tasks: &[Held]) -> Checked {
    let limits = loosest(history, own.arn.as_str(), own.limits(), invoked.began..invoked.ended);
    let tasks = Vec::from_iter(tasks.iter().filter(|task| task.own.arn == own.arn));
    require!(invoked.max_tasks.is_none_or(|most| tasks.len() as u64 <= most), "passed max_tasks");
    let polls = Vec::from_iter(invoked.polls_of(&own.arn).filter_map(|poll| Some((poll.began, poll.ended?))));
    let with_slots = polls.iter().copied().filter(|_| own.groups.is_none());
    let slots = with_slots.chain(tasks.iter().filter_map(|task| Some((task.got_its_slot()?, task.freed))));
    require!(Some(most_at_once(slots)) <= limits.concurrency, "passed its concurrency");
    require!(most_at_once(polls.iter().copied()) <= own.max_pollers, "passed its most pollers");
    let Some(rate) = limits.tasks_per_second else { return Ok(()) };
    let calls = tasks.iter().flat_map(|task| &task.runs).filter(|run| !run.is_later_in_batch);
    let mut began = Vec::from_iter(calls.map(|run| run.began));
    began.sort();
    let mut meter = Meter::default();
    require!(began.into_iter().all(|at| meter.allows(at, Some(rate), invoked)), "passed its rate");
    let waiting = tasks.iter().filter_map(|task| Some((task.received, task.runs.first()?.began - ROUNDING)));
    let most = rate.max(1.0) * own.batch_size.max(1) as f64;
    let has_claimed_ahead = most_at_once(waiting.chain(polls)) as f64 > most;
    require!(!has_claimed_ahead || own.groups.is_some(), "claimed more than a second's worth");
    Ok(())
}

/// A refusal that every task would meet is the end of that activity's polls, and fails the invocation.
fn stops_claiming(invoked: &Invoked, tasks: &[Held], activity: &Arn) -> Checked {
    let tasks = || tasks.iter().filter(|task| task.own.arn == *activity);
    let denied = |call: &&Record| call.effect == DENY && call.replied.is_some();
    let by_heartbeat =
        tasks().flat_map(|task| task.heartbeats.iter().copied().filter(denied)).filter_map(|call| call.replied);
    let by_report = tasks().filter(|task| task.reports.iter().any(denied)).map(|task| task.freed);
    let Some(since) = by_heartbeat.chain(by_report).min() else { return Ok(()) };
    // The holder of a named limit tries again after a minute, in place of the ticks.
    let tries_again = invoked.settings.has_table && invoked.settings.of(activity).weight.is_some();
    let is_too_soon = |poll: &Record| poll.began > since && !(tries_again && poll.began >= since + secs(60));
    require!(!invoked.polls_of(activity).any(is_too_soon), "claimed on after a denial");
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
        let is_deferred =
            |run: &Run| run.deferred && closed.is_none_or(|at| run.ended <= Some(at) && task.own.batch_size == 0);
        let has_started_job = task.own.work == Work::Jobs && closed.is_none();
        return (if has_started_job || task.run().is_some_and(is_deferred) { "deferred" } else { "revoked" }, false);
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
    let was_asked_for = |pair: &[&Run]| {
        let has_waited = |wait| pair[0].ended.is_some_and(|ended| pair[1].began + ROUNDING >= ended + wait);
        pair[0].was_not_called || pair[0].asked_to_wait.is_some_and(has_waited)
    };
    require!(tasks.iter().all(|task| task.runs.windows(2).all(was_asked_for)), "ran a handler twice for a task");
    require!(
        invoked.runs.len() == tasks.iter().map(|task| task.runs.len()).sum::<usize>(),
        "ran a handler for a marker"
    );
    require!(count("polls") == invoked.calls.iter().filter(|call| call.op == Op::Poll).count(), "miscounted its polls");
    // A machine's job counts in the metrics of the invocation that finds its end.
    let has_machine =
        |name: &str| invoked.settings.activities.iter().any(|own| own.work == Work::Jobs && own.arn.name() == name);
    let mut metrics = Vec::from_iter(invoked.metrics.iter().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    metrics.retain(|line| !has_machine(line["Activity"].as_str().unwrap()));
    for (field, metric) in fields.into_iter().chain([("releases", "Releases")]) {
        let had = tasks.iter().filter(|task| outcome(task).0 == field).count();
        require!(count(field) == had || field == "releases", "had {had} tasks {field} and says {summary}");
        let total = |metric: &str| metrics.iter().filter_map(|line| line[metric].as_u64()).sum::<u64>();
        // The summary counts a requeued task among the failed, and the metrics apart from them.
        let written = total(metric) + if field == "failed" { total("Requeued") } else { 0 };
        let busy = summary["activities"].as_object().into_iter().flatten();
        let busy = busy.filter(|(name, own)| own["received"] != 0 && !has_machine(name));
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
