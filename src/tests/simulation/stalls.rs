//! While a task waits, the handler is sound and a worker is alive, some task starts within the bound of the docs.

use std::time::Duration;

use tokio::time::Instant;

use super::fleet::slots_in_use;
use super::history::{Checked, Held, History, Span, ended_at, require};
use super::incidents::{Incident, Kind};
use super::operator::timeline;
use super::settings::{Own, UNITS_PER_MINUTE, UNITS_PER_TASK};
use super::world::JOB_STEP;
use crate::config::Limits;
use crate::stand_in::execution::{Execution, Step};
use crate::tests::network::Effect;
use crate::tests::queues::LIMIT_ID;
use crate::tests::rig::secs;

/// Activities that have ever been under the named limit take turns, so they count as one.
pub(super) type Queues<'a> = [&'a Own];

/// Every set of limits that has applied to one of them.
fn all_limits(history: &History, queues: &Queues) -> Vec<Limits> {
    let scenario = &history.scenario;
    let deployed = scenario.all_settings().flat_map(|settings| queues.iter().map(|own| settings.of(&own.arn).limits()));
    let overridden =
        ids(history, queues).into_iter().flat_map(|id| timeline(&scenario.commands, id)).map(|it| it.limits);
    deployed.chain(overridden).chain(is_shared(history, queues[0]).then_some(scenario.settings().named_limit)).collect()
}

fn is_shared(history: &History, own: &Own) -> bool {
    history.scenario.all_settings().any(|settings| settings.of(&own.arn).weight.is_some())
}

fn ids<'a>(history: &History, queues: &Queues<'a>) -> Vec<&'a str> {
    queues.iter().map(|own| own.arn.as_str()).chain(is_shared(history, queues[0]).then_some(LIMIT_ID)).collect()
}

/// Between two starts, under any of those limits or a group's.
pub(super) fn longest_gap(history: &History, queues: &Queues) -> Duration {
    let gap = |limits: Limits| {
        let for_units = limits.units_per_minute.map_or(0.0, |_| 4.0 * UNITS_PER_TASK * 60.0 / UNITS_PER_MINUTE);
        secs(limits.tasks_per_second.map_or(0.0, f64::recip) + for_units)
    };
    all_limits(history, queues).into_iter().chain(queues.iter().filter_map(|own| own.groups)).map(gap).max().unwrap()
}

/// As docs/reference/limits.md states it.
fn bound(history: &History, queues: &Queues) -> Duration {
    let scenario = &history.scenario;
    // After a death, a task of any activity may have to run alone.
    let may_hold_up = |own: &&Own| scenario.has_faults() || queues.iter().any(|member| member.arn == own.arn);
    let task_time = scenario.settings().activities.iter().filter(may_hold_up).map(|own| own.task_time).max().unwrap();
    let batch_wait = scenario.all_settings().map(|settings| settings.longest_wait()).max().unwrap();
    secs(200) + task_time + scenario.settings().reserve + longest_gap(history, queues) + batch_wait
}

pub(super) fn for_each_set_of_queues(history: &History, check: impl Fn(&Queues) -> Checked) -> Checked {
    let (shared, alone): (Vec<_>, Vec<_>) =
        history.scenario.settings().activities.iter().partition(|own| is_shared(history, own));
    alone.chunks(1).chain(Some(&shared[..]).filter(|it| !it.is_empty())).try_for_each(check)
}

pub(super) fn none(history: &History, tasks: &[Held]) -> Checked {
    for_each_set_of_queues(history, |queues| none_in(history, queues, tasks))
}

fn none_in(history: &History, queues: &Queues, tasks: &[Held]) -> Checked {
    let executions = queues.iter().flat_map(|own| history.work_of(own));
    let waits = Vec::from_iter(executions.flat_map(|(_, execution)| waits(history, execution)));
    // The end of a wait is a start, or an execution that was stopped.
    let mut excuses = Vec::from_iter(waits.iter().map(|(_, end)| (*end, *end)));
    excuses.extend(faults(history));
    excuses.extend(all_slots_in_use(history, queues, tasks));
    excuses.extend(pauses(history, queues, tasks));
    excuses.extend(suspects_running_alone(tasks));
    excuses.sort();
    let bound = bound(history, queues);
    for (from, to) in gaps(&excuses, history.began).into_iter().filter(|(from, to)| *to - *from > bound) {
        // No wait ends inside a gap, so one that began before the gap's end lasts to there.
        let waiting_since = waits.iter().filter(|(began, ended)| *began < to && *ended >= to).min();
        let Some(stall) = waiting_since.map(|(began, _)| to - from.max(*began)) else { continue };
        require!(stall <= bound, "{} stalled for {stall:?}, until {:?}", queues[0].arn, to - history.began);
    }
    Ok(())
}

/// Each stretch that the execution's task spent in the queue.
fn waits(history: &History, execution: &Execution) -> Vec<Span> {
    // The ticks end while a bad input may still wait.
    let ended = ended_at(execution).unwrap_or_else(|| history.last_tick());
    let steps = &execution.history;
    let scheduled = steps.iter().enumerate().filter(|(_, (_, step))| *step == Step::Scheduled);
    scheduled.map(|(index, (at, _))| (*at, steps.get(index + 1).map_or(ended, |(next, _)| *next))).collect()
}

/// The stretches between sorted spans.
pub(super) fn gaps(spans: &[Span], began: Instant) -> Vec<Span> {
    let mut gaps = Vec::new();
    let mut covered_until = began;
    for (from, to) in spans {
        if *from > covered_until {
            gaps.push((covered_until, *from));
        }
        covered_until = covered_until.max(*to);
    }
    gaps
}

/// The bound counts from the last fault. A worker that stays frozen or cut off is one fault, at the moment that it
/// breaks, and one that can't poll is none at all.
pub(super) fn faults(history: &History) -> Vec<Span> {
    let at = |elapsed| history.began + elapsed;
    let mut faults = Vec::new();
    for Incident { kind, span } in &history.scenario.incidents {
        match kind {
            Kind::TableOutage(_) | Kind::NoInvocations => faults.push((at(span.start), at(span.end))),
            Kind::Kill | Kind::CutOff(_) | Kind::Freeze => faults.push((at(span.start), at(span.start))),
            Kind::CannotPoll(_) => {}
        }
    }
    let killed = history.invocations.iter().filter(|invoked| invoked.result.is_none());
    faults.extend(killed.map(|invoked| (invoked.ended, invoked.ended)));
    if history.scenario.mishaps == 0.0 {
        return faults;
    }
    for invoked in &history.invocations {
        let spoiled = invoked.calls.iter().filter(|call| call.effect != Effect::Pass);
        faults.extend(spoiled.filter_map(|call| Some((call.began, call.ended?))));
    }
    faults
}

/// Each may hold up another activity too, for as long as docs/reference/limits.md says.
fn suspects_running_alone(tasks: &[Held]) -> Vec<Span> {
    let suspects = tasks.iter().filter(|task| task.runs.iter().any(|run| run.is_suspect));
    suspects.map(|task| (task.received, task.freed.min(task.received + task.own.task_time + secs(65)))).collect()
}

fn all_slots_in_use(history: &History, queues: &Queues, tasks: &[Held]) -> Vec<Span> {
    // Without requeue, a queue waits whenever one of its groups is at its limit.
    let of_groups = queues.iter().filter(|own| !own.definitions.all_have_the_rule()).filter_map(|own| own.groups);
    let fewest =
        all_limits(history, queues).into_iter().chain(of_groups).filter_map(|it| it.concurrency).min().unwrap();
    let mut slots = Vec::from_iter(queues.iter().flat_map(|own| slots_in_use(own, tasks)));
    for sample in history.indexes.iter().filter(|sample| queues.iter().any(|own| own.arn == sample.activity)) {
        slots.extend(sample.jobs.keys().map(|_| (sample.at - JOB_STEP, sample.at)));
    }
    // A deferred task of a batch makes no call that shows when it left its slot, so any batch may have the last one.
    let batched =
        tasks.iter().filter(|task| task.own.batch_size > 0 && queues.iter().any(|own| own.arn == task.own.arn));
    let deferred = batched.filter(|task| task.run().is_some_and(|run| run.deferred));
    let call_of = |task: &Held| {
        let began = task.run()?.began;
        Some((began, task.invoked.runs.iter().filter(|run| run.began == began).filter_map(|run| run.ended).max()?))
    };
    slots.extend(deferred.filter_map(call_of));

    let mut changes = Vec::from_iter(slots.into_iter().flat_map(|(from, to)| [(from, 1), (to, -1)]));
    changes.sort();
    let mut full = Vec::new();
    let mut in_use = 0;
    for pair in changes.windows(2) {
        in_use += pair[0].1;
        if in_use >= fewest as i32 {
            full.push((pair[0].0, pair[1].0));
        }
    }
    full
}

/// The operator's, and those that a failure may begin. A probe holds back the rest, and so does a first task
/// whose cost is not known.
fn pauses(history: &History, queues: &Queues, tasks: &[Held]) -> Vec<Span> {
    let scenario = &history.scenario;
    let mut pauses = Vec::new();
    for id in ids(history, queues) {
        let orders = timeline(&scenario.commands, id);
        let paused = orders.windows(2).filter(|pair| pair[0].is_paused);
        pauses.extend(paused.map(|pair| (history.began + pair[0].since, history.began + pair[1].since)));
    }
    let has_breaker = |own: &&Own| scenario.all_settings().any(|settings| settings.of(&own.arn).breaker_failures > 0);
    let can_pause = queues.iter().any(has_breaker) || !scenario.has_sound_handler() || scenario.mishaps > 0.0;
    let mut tasks = Vec::from_iter(tasks.iter().filter(|task| queues.iter().any(|own| own.arn == task.own.arn)));
    tasks.sort_by_key(|task| task.received);
    let mut may_be_probe = false;
    for task in tasks {
        let was_not_called = task.runs.iter().any(|run| run.was_not_called || run.asked_to_wait.is_some());
        let has_failed = was_not_called || (can_pause && task.verdict != Some(&Step::Succeeded));
        let closed = task.closed.unwrap_or(history.ended).max(task.freed);
        let closed = if has_failed { end_of_round(history, task.own, closed) } else { closed };
        may_be_probe |= has_failed;
        if may_be_probe || task.invoked.settings.counts_units(task.own) {
            pauses.push((task.received, closed + secs(if has_failed { 300 } else { 0 })));
        }
    }
    pauses
}

/// A round of probes that has `failed` then waits up to five minutes for an open job, and a tick finds that job ended.
fn end_of_round(history: &History, own: &Own, failed: Instant) -> Instant {
    let meanwhile =
        history.indexes.iter().filter(|it| it.activity == own.arn && (failed..failed + secs(360)).contains(&it.at));
    meanwhile.map(|sample| sample.at + JOB_STEP).max().unwrap_or(failed)
}
