//! While a task waits, the handler is sound and a worker is alive, some task starts within the bound of the docs.

use std::time::Duration;

use tokio::time::Instant;

use super::checks::{Checked, held, require};
use super::fleet::slots_in_use;
use super::incidents::{Incident, Kind};
use super::scenario::Limits;
use super::world::History;
use crate::stand_in::execution::{Execution, Stage, Step};
use crate::tests::network::Effect;
use crate::tests::rig::secs;

type Span = (Instant, Instant);

/// As docs/limits.md states it.
fn bound(history: &History, own: &Limits) -> Duration {
    let gap_between_starts = secs(own.rate.map_or(0.0, f64::recip));
    secs(200) + own.task_time + history.scenario.reserve + gap_between_starts + history.scenario.longest_wait
}

pub(super) fn none(history: &History) -> Checked {
    for own in &history.scenario.activities {
        let is_own = |execution: &&Execution| {
            history.machines.contains(&execution.machine.arn)
                && execution.machine.definition.task.as_ref().is_some_and(|task| task.activity == own.arn)
        };
        let waits = Vec::from_iter(history.model.executions.iter().filter(is_own).flat_map(waits));
        // The end of a wait is a start, or an execution that was stopped.
        let mut excuses = Vec::from_iter(waits.iter().map(|(_, end)| (*end, *end)));
        excuses.extend(faults(history));
        excuses.extend(all_slots_in_use(history, own));
        excuses.extend(pauses(history, own));
        excuses.sort();
        for (from, to) in gaps(&excuses, history.began) {
            // No wait ends inside a gap, so one that began before the gap's end lasts to there.
            let waiting_since = waits.iter().filter(|(began, ended)| *began < to && *ended >= to).min();
            let Some(stall) = waiting_since.map(|(began, _)| to - from.max(*began)) else { continue };
            require!(stall <= bound(history, own), "{} stalled for {stall:?}, until {:?}", own.arn, to - history.began);
        }
    }
    Ok(())
}

/// Each stretch that the execution's task spent in the queue.
fn waits(execution: &Execution) -> Vec<Span> {
    let Stage::Ended { at: ended, .. } = execution.stage else { return Vec::new() };
    let steps = &execution.history;
    let scheduled = steps.iter().enumerate().filter(|(_, (_, step))| *step == Step::Scheduled);
    scheduled.map(|(index, (at, _))| (*at, steps.get(index + 1).map_or(ended, |(next, _)| *next))).collect()
}

/// The stretches between sorted spans.
fn gaps(spans: &[Span], began: Instant) -> Vec<Span> {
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
fn faults(history: &History) -> Vec<Span> {
    let at = |elapsed| history.began + elapsed;
    let mut faults = Vec::new();
    for Incident { kind, span } in &history.scenario.incidents {
        match kind {
            Kind::TableOutage(_) => faults.push((at(span.start), at(span.end))),
            Kind::Kill | Kind::CutOff(_) | Kind::Freeze => faults.push((at(span.start), at(span.start))),
            Kind::CannotPoll(_) => {}
        }
    }
    if history.scenario.mishaps == 0.0 {
        return faults;
    }
    for invoked in &history.invocations {
        if invoked.result.is_none() {
            faults.push((invoked.ended, invoked.ended));
        }
        let spoiled = invoked.calls.iter().filter(|call| call.effect != Effect::Pass);
        faults.extend(spoiled.filter_map(|call| Some((call.began, call.ended?))));
    }
    faults
}

fn all_slots_in_use(history: &History, own: &Limits) -> Vec<Span> {
    let mut changes =
        Vec::from_iter(slots_in_use(history, own).into_iter().flat_map(|(from, to)| [(from, 1), (to, -1)]));
    changes.sort();
    // A deferred task of a batch makes no call that shows when it left its slot, so any batch may have the last one.
    let runs = history.invocations.iter().flat_map(|invoked| &invoked.runs);
    let hides_slots = own.batch_size > 1 && !history.scenario.has_sound_handler();
    let mut full = Vec::new();
    if hides_slots {
        full.extend(runs.filter_map(|run| Some((run.began, run.ended?))));
    }
    let mut in_use = 0;
    for pair in changes.windows(2) {
        in_use += pair[0].1;
        if in_use >= own.concurrency as i32 {
            full.push((pair[0].0, pair[1].0));
        }
    }
    full
}

/// A handler that is not sound may pause its activity with any task, and a probe holds back the rest.
fn pauses(history: &History, own: &Limits) -> Vec<Span> {
    let scenario = &history.scenario;
    if scenario.has_sound_handler() {
        return Vec::new();
    }
    let tasks = history.invocations.iter().flat_map(|invoked| held(history, invoked));
    let pause = |(received, freed)| match scenario.breaker_failures {
        0 => (freed, freed + secs(300)),
        _ => (received, freed + secs(300)),
    };
    tasks.filter(|task| *task.activity == own.arn).map(|task| pause((task.received, task.freed))).collect()
}
