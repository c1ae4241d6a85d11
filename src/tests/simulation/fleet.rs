//! With a table, the limits and the pauses hold for all invocations and long-running workers together.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::history::{Checked, Held, History, Invoked, Span, most_at_once, require};
use super::operator::{Orders, id_of_group, timeline};
use super::rates::Meter;
use super::settings::{Own, UNITS_PER_MINUTE, UNITS_PER_TASK, Work};
use crate::config::Limits;
use crate::tests::network::{Effect, Op};
use crate::tests::queues::LIMIT_ID;
use crate::tests::rig::secs;

/// A worker that can reach the table follows a command within this time. One more second is for its clock.
const TIME_TO_FOLLOW: Duration = Duration::from_secs(11);

/// One call of the handler, or one job's start.
struct Start<'a> {
    invoked: &'a Invoked,
    own: &'a Own,
    /// That of a job is not on record.
    group: Option<&'a str>,
    at: Instant,
    /// When its tasks ran.
    running: Vec<Span>,
    tasks_that_spent_units: usize,
}

pub(super) fn limits_hold(history: &History, tasks: &[Held]) -> Checked {
    if !history.scenario.settings().has_table {
        return Ok(());
    }
    let mut starts = starts(history, tasks);
    starts.sort_by_key(|start| start.at);
    for own in &history.scenario.settings().activities {
        slots_hold(history, own, tasks)?;
        pauses_hold(history, own)?;
        let starts = Vec::from_iter(starts.iter().filter(|start| start.own.arn == own.arn));
        let running = Vec::from_iter(starts.iter().flat_map(|start| start.running.clone()));
        starts_hold(history, own.arn.as_str(), &starts, &running, |start| start.own.limits())?;
        if own.groups.is_some() {
            let groups = BTreeSet::from_iter(starts.iter().filter_map(|start| start.group));
            groups.into_iter().try_for_each(|group| limits_of_group_hold(history, own, group, &starts))?;
        }
    }
    let starts = Vec::from_iter(starts.iter().filter(|start| start.own.weight.is_some()));
    let whole_call = |start: &&Start| {
        Some((start.at, start.running.iter().filter(|(from, _)| *from == start.at).map(|(_, to)| *to).max()?))
    };
    let running = Vec::from_iter(starts.iter().filter_map(whole_call));
    starts_hold(history, LIMIT_ID, &starts, &running, |start| start.invoked.settings.named_limit)
}

fn limits_of_group_hold(history: &History, own: &Own, group: &str, starts: &[&Start]) -> Checked {
    let id = id_of_group(own.arn.as_str(), group);
    let starts = Vec::from_iter(starts.iter().copied().filter(|start| start.group == Some(group)));
    for start in &starts {
        let is_paused = orders(history, &id, behind(history, start.invoked, start.at)).iter().all(|it| it.is_paused);
        require!(!is_paused, "{} started a task of {id} during its pause", start.invoked.name);
    }
    let running = Vec::from_iter(starts.iter().flat_map(|start| start.running.clone()));
    starts_hold(history, &id, &starts, &running, |start| start.own.groups.unwrap_or_default())
}

fn starts<'a>(history: &'a History, tasks: &'a [Held]) -> Vec<Start<'a>> {
    let mut starts = Vec::new();
    let by_token: HashMap<_, _> = tasks.iter().filter_map(|task| Some((task.run()?.token.as_str(), task))).collect();
    for invoked in &history.invocations {
        // The runs of a batch follow each other in the record.
        for run in &invoked.runs {
            let Some(task) = by_token.get(run.token.as_str()) else { continue };
            if !run.is_later_in_batch {
                starts.push(Start {
                    invoked,
                    own: task.own,
                    group: Some(&task.group),
                    at: run.began,
                    running: Vec::new(),
                    tasks_that_spent_units: 0,
                });
            }
            let start = starts.last_mut().expect("a batch has a first task");
            assert_eq!(start.group, Some(task.group.as_str()), "a batch should hold one group");
            // A task that is revoked leaves its batch, and its slot with it.
            let end = run.ended.unwrap_or(invoked.ended);
            let was_revoked = task.closed.is_some_and(|closed| closed < end);
            let leaves_silently = task.reports.is_empty() && run.deferred && !was_revoked;
            let end = if leaves_silently { end } else { end.min(task.freed) };
            start.running.extend(while_awake(invoked, run.began, end));
            start.tasks_that_spent_units += usize::from(run.has_spent_units);
        }
        // A job's start that is sent again is no further job, so only an invocation that met no fault shows the rate.
        for own in invoked.settings.activities.iter().filter(|own| own.work == Work::Jobs && !invoked.met_faults()) {
            let machine = own.machine("job");
            let calls =
                invoked.calls.iter().filter(|call| call.op == Op::StartJob && call.resource.as_ref() == Some(&machine));
            starts.extend(calls.map(|call| Start {
                invoked,
                own,
                group: None,
                at: call.began,
                running: Vec::new(),
                tasks_that_spent_units: 0,
            }));
        }
    }
    starts
}

/// What the operator has ordered for an item at any moment of this time.
fn orders(history: &History, id: &str, time: Range<Instant>) -> Vec<Orders> {
    let mut orders = timeline(&history.scenario.commands, id);
    // A clock that is a second ahead ends a value that much sooner.
    orders.retain(|it| history.began + it.since <= time.end + secs(1));
    orders.split_off(orders.iter().rposition(|it| history.began + it.since < time.start).unwrap_or(0))
}

/// The highest limits that were in force at any moment of this time.
pub(super) fn loosest(history: &History, id: &str, deployed: Limits, time: Range<Instant>) -> Limits {
    let all = Vec::from_iter(orders(history, id, time).iter().map(|it| it.limits.or(deployed)));
    Limits {
        concurrency: all.iter().map(|it| it.concurrency).reduce(|one, other| Some(one?.max(other?))).flatten(),
        tasks_per_second: all
            .iter()
            .map(|it| it.tasks_per_second)
            .reduce(|one, other| Some(one?.max(other?)))
            .flatten(),
        units_per_minute: deployed.units_per_minute,
    }
}

/// The time whose commands a worker may be going by at this moment.
fn behind(history: &History, invoked: &Invoked, at: Instant) -> Range<Instant> {
    if history.scenario.commands.is_empty() {
        return at..at;
    }
    let is_table = |op| matches!(op, Op::TableRead | Op::TableWrite);
    let is_cut_off =
        invoked.frozen.is_some() || invoked.calls.iter().any(|it| is_table(it.op) && it.effect != Effect::Pass);
    (if is_cut_off { invoked.began } else { at - TIME_TO_FOLLOW.min(at - history.began) })..at
}

/// The highest concurrency that an activity has ever had.
pub(super) fn most_slots(history: &History, own: &Own) -> usize {
    let deployed = history.scenario.all_settings().map(|settings| settings.of(&own.arn).limits());
    let ever = |limits| loosest(history, own.arn.as_str(), limits, history.began..history.ended).concurrency;
    deployed.filter_map(ever).max().unwrap()
}

/// A poll has a slot too, unless its task is to wait for its group's turn.
fn slots_hold(history: &History, own: &Own, tasks: &[Held]) -> Checked {
    let mut slots = slots_in_use(own, tasks);
    for invoked in history.invocations.iter().filter(|_| own.groups.is_none()) {
        for poll in invoked.polls_of(&own.arn) {
            slots.extend(poll.ended.map(|ended| while_awake(invoked, poll.began, ended)).unwrap_or_default());
        }
    }
    let most = most_slots(history, own);
    let open_at = |at: Instant| slots.iter().filter(move |(from, to)| (*from..*to).contains(&at));
    let too_many = || {
        let (at, _) = slots.iter().find(|(from, _)| open_at(*from).count() > most)?;
        Some(Vec::from_iter(open_at(*at).map(|(from, to)| *from - history.began..*to - history.began)))
    };
    require!(
        most_at_once(slots.iter().copied()) <= most,
        "the fleet passed its concurrency on {}: {:?}",
        own.arn,
        too_many()
    );
    Ok(())
}

fn pauses_hold(history: &History, own: &Own) -> Checked {
    for invoked in history.invocations.iter().filter(|_| !history.scenario.commands.is_empty()) {
        let ids = [Some(own.arn.as_str()), invoked.settings.of(&own.arn).weight.map(|_| LIMIT_ID)];
        for poll in invoked.polls_of(&own.arn).filter(|poll| !invoked.thaws_at(poll.began)) {
            let is_paused =
                |id| orders(history, id, behind(history, invoked, poll.began)).iter().all(|it| it.is_paused);
            require!(!ids.into_iter().flatten().any(is_paused), "{} polled during a pause", invoked.name);
        }
    }
    Ok(())
}

/// Each start keeps to the limits that its worker had to know by then.
fn starts_hold(
    history: &History,
    id: &str,
    starts: &[&Start],
    running: &[Span],
    deployed: fn(&Start) -> Limits,
) -> Checked {
    let limits_at = |start: &Start| loosest(history, id, deployed(start), behind(history, start.invoked, start.at));
    let mut meter = Meter::default();
    let [mut begins, mut ends] =
        [running.iter().map(|span| span.0).collect(), running.iter().map(|span| span.1).collect::<Vec<_>>()];
    begins.sort();
    ends.sort();
    // The units that are not paid off, as of a moment.
    let (mut debt, mut as_of) = (0.0, history.began);
    for start in starts {
        let (limits, when) = (limits_at(start), start.at - history.began);
        let at_once = begins.partition_point(|at| *at <= start.at) - ends.partition_point(|at| *at <= start.at);
        let is_within = |limits: Limits| limits.concurrency.is_none_or(|most| at_once <= most);
        // A task's further try is in the slot that it had, beside a successor whose deploy may allow more.
        let is_successor = |it: &&&Start| it.invoked.began > start.invoked.began && it.at < start.at;
        let is_of_other_deploy = |it: &&&Start| !Arc::ptr_eq(&it.invoked.settings, &start.invoked.settings);
        let mut successors = starts.iter().filter(is_successor).filter(is_of_other_deploy);
        let is_within = is_within(limits) || successors.any(|it| is_within(limits_at(it)));
        require!(is_within, "the fleet passed the concurrency of {id} at {when:?}");

        // A holder from before a deploy drops the gap of a rate that it doesn't have.
        let is_of_other_deploy = |it: &&Invoked| !Arc::ptr_eq(&it.settings, &start.invoked.settings);
        let mut others = history.invocations.iter().filter(is_of_other_deploy);
        let last = meter.last_start();
        if !meter.allows(start.at, limits.tasks_per_second, start.invoked) {
            // The last second's starts count too.
            let is_beside = |other: &Invoked| other.began < start.at && last < Some(other.ended + secs(2));
            // A faster rate that an operator set meanwhile has ended the gap of a slow one.
            let was_ended_early = |last: Instant| {
                let fastest = loosest(history, id, deployed(start), last..start.at).tasks_per_second;
                fastest != limits.tasks_per_second && fastest.is_none_or(|rate| start.at - last >= secs(rate.recip()))
            };
            require!(
                others.any(is_beside) || last.is_some_and(was_ended_early),
                "the fleet passed the rate of {id} at {when:?}"
            );
            meter = Meter::default();
        }

        // A crash loses the charges since the last write, and `resume` clears the debt.
        if limits.units_per_minute.is_some() && !history.scenario.has_faults() && history.scenario.commands.is_empty() {
            debt = (debt - (start.at - as_of).as_secs_f64() * UNITS_PER_MINUTE / 60.0).max(0.0);
            require!(debt <= UNITS_PER_MINUTE, "the fleet passed the units of {id} at {when:?}");
            (debt, as_of) = (debt + start.tasks_that_spent_units as f64 * UNITS_PER_TASK, start.at);
        }
    }
    Ok(())
}

/// When each task of the activity had a slot.
pub(super) fn slots_in_use(own: &Own, tasks: &[Held]) -> Vec<Span> {
    let tasks = tasks.iter().filter(|task| task.own.arn == own.arn);
    let spans = |task: &Held| Some(while_awake(task.invoked, task.got_its_slot()?, task.left_its_slot()));
    tasks.filter_map(spans).flatten().collect()
}

/// A frozen process uses no slot, and nor does the work that it only ends as it thaws.
fn while_awake(invoked: &Invoked, from: Instant, to: Instant) -> Vec<Span> {
    let Some(frozen) = &invoked.frozen else { return Vec::from_iter((from < to).then_some((from, to))) };
    // Time for a reply that was on its way, for a cancelled handler to clean up, and for one report.
    let has_ended_its_work = frozen.end + secs(3);
    let parts = [(from, to.min(frozen.start)), (from.max(has_ended_its_work), to)];
    parts.into_iter().filter(|(from, to)| from < to).collect()
}
