//! If the vendor would accept a task that is waiting, some such task succeeds within a bounded time.
//!
//! `stalls` asks only that tasks start. A queue whose every start fails passes that check, and not this one.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::handler::{Behaviour, Input, Run};
use super::history::{Checked, Held, History, Span, ended_at, require};
use super::scenario::FAULTS_END;
use super::settings::{Own, Work};
use super::stalls::{Queues, faults, for_each_set_of_queues, gaps, longest_gap};
use crate::config::PollMode;
use crate::stand_in::execution::{Ending, Step};
use crate::tests::rig::secs;

/// A lost task's timeout, the `Retry`'s longest wait, the breaker's longest pause and a take-over, each with time to spare.
const BOUND: Duration = Duration::from_secs(45 * 60);

pub(super) fn is_made(history: &History, tasks: &[Held]) -> Checked {
    for_each_set_of_queues(history, |queues| is_made_in(history, queues, tasks))
}

fn is_made_in(history: &History, queues: &Queues, tasks: &[Held]) -> Checked {
    let mut acceptable = BTreeSet::new();
    let mut waits = Vec::new();
    // The clock begins again at each of these. A call that the vendor spoils at random was the worker's fair try.
    let mut fresh_starts = Vec::from_iter(history.vendors_calls.iter().filter(|it| it.was_unlucky).map(|it| it.at));
    for own in queues {
        // `hang-up` strands tasks, as the manual says, and a job's state takes longer than the bound to notice.
        let strands_jobs = own.work != Work::Tasks && history.scenario.settings().mode == PollMode::HangUp;
        for (id, execution) in history.work_of(own) {
            if !strands_jobs && history.input_of(id).is_some_and(|input| would_be_accepted(own, &input)) {
                let ended = ended_at(execution).unwrap_or_else(|| history.last_tick());
                acceptable.insert(id);
                waits.push((execution.began, ended));
                fresh_starts.extend(matches!(execution.ending(), Some(Ending::Succeeded { .. })).then_some(ended));
            }
        }
    }
    fresh_starts.extend(tries_lost_to_other_queues(history, queues, tasks));
    waits.push((history.ended, history.ended));
    waits.sort();
    let nobody_waits = gaps(&waits, history.began);
    fresh_starts.extend(nobody_waits.iter().map(|(_, end)| *end).chain([history.began, history.ended]));
    fresh_starts.sort();

    let gap = longest_gap(history, queues);
    let mut excuses = excuses(history, queues, tasks, &acceptable, gap);
    excuses.extend(nobody_waits.into_iter().chain([(history.ended, history.ended)]));
    excuses.sort();
    let unexcused = gaps(&excuses, history.began);
    // A call may be cut once at an invocation's deadline, and start again in the next.
    let bound = BOUND + history.scenario.timeout * 2 + gap * 2;
    for pair in fresh_starts.windows(2).filter(|pair| pair[1] - pair[0] > bound) {
        let overlap = |(from, to): &Span| pair[1].min(*to) - pair[0].max(*from);
        let wasted: Duration = unexcused.iter().map(overlap).sum();
        let [from, to] = [pair[0], pair[1]].map(|at| at - history.began);
        let waiting = || a_waiting_execution(history, &acceptable, (pair[0], pair[1]));
        require!(wasted <= bound, "{} made no progress from {from:?} to {to:?}. {}", queues[0].arn, waiting());
    }
    Ok(())
}

/// All activities call one vendor. It would not accept a task while it is busy with another activity's call.
fn tries_lost_to_other_queues(history: &History, queues: &Queues, tasks: &[Held]) -> Vec<Instant> {
    if history.scenario.vendor.is_none() {
        return Vec::new();
    }
    let (ours, others): (Vec<_>, Vec<_>) =
        tasks.iter().partition(|task| queues.iter().any(|it| it.arn == task.own.arn));
    let served = others.iter().flat_map(|task| &task.runs).filter(|run| !run.was_turned_away);
    let served = Vec::from_iter(served.filter_map(|run| Some((run.began, run.ended?))));
    let turned_away = ours.iter().flat_map(|task| &task.runs).filter(|run| run.was_turned_away);
    let met_another = |run: &&&Run| served.iter().any(|(from, to)| Some(*from) <= run.ended && run.began <= *to);
    turned_away.filter(met_another).map(|run| run.began).collect()
}

/// The story of one that waited at the end of this span, for the complaint.
fn a_waiting_execution(history: &History, acceptable: &BTreeSet<usize>, (_, end): Span) -> String {
    let executions = acceptable.iter().map(|id| (id, &history.model.executions[*id]));
    let mut waiting = executions.filter(|(_, it)| it.began < end && ended_at(it).is_none_or(|ended| ended >= end));
    let story = |(id, execution)| format!("Execution {id} was waiting: {:?}", history.steps_of(execution));
    waiting.next().map(story).unwrap_or_default()
}

/// The vendor's own time is left out. Each scenario's timeout has room for it, though its task time may not.
fn would_be_accepted(own: &Own, input: &Input) -> bool {
    let longest = if own.heartbeat.is_zero() { secs(15) } else { own.task_time };
    own.work == Work::Jobs || (input.behaviour == Behaviour::Succeed && input.length <= longest)
}

/// The time that faults, an operator or a bad release have taken, and that in which other work had the limits.
fn excuses(
    history: &History,
    queues: &Queues,
    tasks: &[Held],
    acceptable: &BTreeSet<usize>,
    gap: Duration,
) -> Vec<Span> {
    let (scenario, at) = (&history.scenario, |elapsed| history.began + elapsed);
    let mut excuses = faults(history);
    if scenario.has_faults() || !scenario.commands.is_empty() {
        excuses.push((history.began, at(FAULTS_END) + gap));
    }
    excuses.extend(scenario.bad_release.iter().map(|it| (at(it.during.start), at(it.during.end) + gap)));
    for task in tasks.iter().filter(|task| queues.iter().any(|own| own.arn == task.own.arn)) {
        let is_job = task.own.work == Work::Jobs || task.run().is_some_and(|run| run.deferred);
        // With heartbeats turned off, the state gives up on a task that waits for its turn, and the worker can't tell.
        let was_given_up = task.own.heartbeat.is_zero() && task.verdict == Some(&Step::TimedOut);
        let is_other_work = (!acceptable.contains(&task.execution) || was_given_up) && !task.runs.is_empty();
        if is_job || is_other_work {
            let left: Instant = task.closed.filter(|_| is_job).unwrap_or(task.freed);
            excuses.push((task.runs.first().map_or(task.received, |run| run.began), left + gap));
        }
    }
    excuses
}
