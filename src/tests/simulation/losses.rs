//! Whatever a vendor, an input or a release does, every execution ends and every good input succeeds.

use std::time::Duration;

use tokio::time::Instant;

use super::definitions::Definitions;
use super::handler::{Behaviour, CANNOT_BE_CALLED, Input, THROTTLED};
use super::history::{Checked, History, Invoked, ROUNDING, ended_at, require};
use super::operator::Action;
use super::scenario::{FAULTS_END, Trouble};
use super::settings::{Own, Work};
use crate::config::PollMode;
use crate::handler::names;
use crate::stand_in::execution::{Ending, Execution, Step};
use crate::tests::network::{Effect, Op};
use crate::tests::remote::{Habits, Signal, UNKNOWN_ERRORS};
use crate::tests::rig::secs;

/// A failure waits 8 s for a first reading. At the slowest round trip, that reading lists little more than this.
const PAGES_IN_TIME: usize = 15;

pub(super) fn none(history: &History) -> Checked {
    for own in &history.scenario.settings().activities {
        let requeue_from = requeue_from(history, own);
        for (id, execution) in history.work_of(own) {
            let requeues = requeue_from.is_some_and(|from| execution.began >= from);
            let checked = one_execution(history, own, execution, history.input_of(id), requeues);
            checked.map_err(|broken| format!("{} {broken}: {:?}", execution.arn, history.steps_of(execution)))?;
        }
    }
    Ok(())
}

/// The ticks go on until no execution has ended for hours. Only one whose input is bad may be held for good.
pub(super) fn all_end(history: &History) -> Checked {
    let mut executions = history.scenario.settings().activities.iter().flat_map(|own| history.work_of(own));
    executions.try_for_each(|(id, execution)| {
        let is_bad = history.input_of(id).is_some_and(|input| input.behaviour.never_gets_better());
        require!(
            execution.ending().is_some() || is_bad,
            "{} never ended: {:?}",
            execution.arn,
            history.steps_of(execution)
        );
        Ok(())
    })
}

/// From when on requeue has to be on, if ever.
fn requeue_from(history: &History, own: &Own) -> Option<Instant> {
    match own.definitions {
        Definitions::SecondWithoutRule => None,
        Definitions::RuleAdded(at) => {
            let older = history.work_of(own).filter(|(_, execution)| !has_the_rule(execution));
            let last_end =
                older.map(|(_, it)| ended_at(it).unwrap_or(history.ended)).fold(history.began + at, Ord::max);
            // A reading is due within five minutes, and a long list of executions takes several.
            Some(last_end + secs(900))
        }
        _ => own.requeues.then_some(history.began),
    }
}

fn has_the_rule(execution: &Execution) -> bool {
    execution.machine.source.contains(r#"["Worker.Requeued"]"#)
}

fn one_execution(history: &History, own: &Own, execution: &Execution, input: Option<Input>, requeues: bool) -> Checked {
    let is_requeue =
        |(_, step): &(Instant, Step)| matches!(step, Step::Failed { error, .. } if error == names::REQUEUED);
    require!(has_the_rule(execution) || !execution.history.iter().any(is_requeue), "was requeued without the rule");
    if requeues {
        let is_missed = |(at, step): &(Instant, Step)| is_blameless(step) && !could_not_read_machines(history, *at);
        require!(!execution.history.iter().any(is_missed), "was not requeued");
    }
    let Some(input) = input.filter(|input| is_good(history, own, input)) else { return Ok(()) };
    let has_succeeded = matches!(execution.ending(), Some(Ending::Succeeded { .. } | Ending::Aborted));
    if requeues && !has_succeeded && execution.ending().is_some() {
        let is_excused =
            is_lost_to_faults(history, own, execution) || is_lost_without_evidence(history, own, execution);
        require!(is_excused, "has a good input and did not succeed");
    }
    if is_calm(history, own, execution, &input, requeues) {
        let spends_a_retry = |(at, step): &(Instant, Step)| match step {
            Step::Failed { error, .. } => error != names::REQUEUED,
            // A task may wait for a pause or a limit, and without heartbeats its state gives up on it meanwhile.
            Step::TimedOut => !(own.heartbeat.is_zero() && may_wait(history, own, *at)),
            _ => false,
        };
        require!(!execution.history.iter().any(spends_a_retry), "met no fault, and yet");
        let is_plain = history.scenario.has_sound_handler() && !may_wait(history, own, execution.began);
        require!(!is_plain || execution.history.len() == 3, "met nothing at all, and yet");
    }
    Ok(())
}

/// Whether a worker may have had to go by the defaults then, with nothing kept and its reading spoiled or unfinished.
fn could_not_read_machines(history: &History, at: Instant) -> bool {
    let settings = history.scenario.settings();
    let is_for_reading = |op| matches!(op, Op::DescribeMachine | Op::ListRunning | Op::DescribeOlderMachine);
    let is_for_table = |op| matches!(op, Op::TableRead | Op::TableWrite);
    let was_spoiled = |invoked: &Invoked, is_kind: &dyn Fn(Op) -> bool| {
        let mut calls = invoked.calls.iter().filter(|call| is_kind(call.op) && call.began < at);
        invoked.frozen.is_some() || calls.any(|call| call.effect != Effect::Pass)
    };
    // Without a table, each process makes a first reading of its own.
    let lists =
        |invoked: &Invoked| invoked.calls.iter().filter(|call| call.op == Op::ListRunning && call.began <= at).count();
    let has_stored_reading =
        || settings.has_table && history.invocations.iter().any(|it| it.ended + secs(310) < at && lists(it) > 0);
    let had_too_many_to_list = |invoked: &Invoked| lists(invoked) > PAGES_IN_TIME && !has_stored_reading();
    let mut recent = history.invocations.iter().filter(|it| it.began <= at && at < it.ended + secs(310));
    settings.leaves_it_to_machines
        && recent
            .any(|it| was_spoiled(it, &is_for_reading) || was_spoiled(it, &is_for_table) || had_too_many_to_list(it))
}

/// A failure that requeue is there to replace.
fn is_blameless(step: &Step) -> bool {
    let Step::Failed { error, cause } = step else { return false };
    let is_retryable =
        ["429", "asked to wait"].contains(&cause.as_str()) || cause.starts_with("the handler was not called");
    [THROTTLED, CANNOT_BE_CALLED].contains(&error.as_str()) || (error == names::RETRYABLE && is_retryable)
}

/// It succeeds within its time, if its release and its vendor let it.
fn is_good(history: &History, own: &Own, input: &Input) -> bool {
    let scenario = &history.scenario;
    // Without heartbeats, the state's HeartbeatSeconds bounds a task.
    let longest = own.task_time.min(if own.heartbeat.is_zero() { secs(28) } else { Duration::MAX });
    let vendors_time = scenario.vendor.map_or(Duration::ZERO, Habits::longest_call);
    let lateness = ROUNDING + scenario.lateness() * 4;
    let preparation = if own.prepares_tasks() { scenario.round_trip * 2 } else { Duration::ZERO };
    let fits = input.behaviour == Behaviour::Succeed && preparation + input.length + vendors_time + lateness < longest;
    // A batch is as slow as its slowest task, and fails with any that panics. `hang-up` strands tasks.
    let is_quick = own.work == Work::Jobs || (fits && (own.batch_size <= 1 || !scenario.has_odd_inputs));
    is_quick && scenario.settings().mode != PollMode::HangUp
}

/// Whether it used up a `Retry` rule in a way that the docs own up to.
fn is_lost_to_faults(history: &History, own: &Own, execution: &Execution) -> bool {
    let scenario = &history.scenario;
    let Some(Ending::Failed { error, .. }) = execution.ending() else { return false };
    let is_out_of_time = ["States.Timeout", names::SHUTDOWN, names::DEADLINE_EXCEEDED].contains(&error.as_str());
    // Each spoiled call or crash may cost a try, and so may a wait without heartbeats or a slow task of its batch.
    let has_waited_in_vain = is_out_of_time && (own.heartbeat.is_zero() || own.batch_size > 1);
    if has_waited_in_vain || (scenario.mishaps > 0.0 && execution.began < history.began + FAULTS_END) {
        return true;
    }
    let Some(release) = scenario.bad_release.as_ref().filter(|_| own.arn == scenario.settings().activities[0].arn)
    else {
        return false;
    };
    let [released, rolled_back] = [release.during.start, release.during.end].map(|time| history.began + time);
    let is_breakers_business = matches!(release.trouble, Trouble::Throws | Trouble::Hangs) || own.work == Work::Jobs;
    let has_breaker =
        scenario.all_settings().all(|settings| settings.has_table && settings.of(&own.arn).breaker_failures > 0);
    // Each has two retries, and the breaker needs ten failed calls. Fewer than five look like bad inputs.
    let is_left = |(_, other): &(usize, &Execution)| other.began <= released && ended_at(other) > Some(released);
    let left = history.work_of(own).filter(is_left).count();
    let is_left_alone = left.div_ceil(own.batch_size.max(1)) < 5;
    // `resume` closes the breaker, and a holder that dies or is cut off may take its count along.
    let is_resume = |at: Duration| release.during.contains(&at);
    let resumes = scenario.commands.iter().filter(|it| it.action == Action::Resume && is_resume(it.at)).count();
    let is_count_lost = resumes + scenario.incidents.len() >= 2 && execution.began < rolled_back;
    is_breakers_business && execution.began <= rolled_back && (!has_breaker || is_left_alone || is_count_lost)
}

/// Whether the vendor failed it with an error that the worker doesn't know, and nothing could show that the input was not
/// to blame. docs/reference/overload.md owns up to these cases.
fn is_lost_without_evidence(history: &History, own: &Own, execution: &Execution) -> bool {
    let Some(Ending::Failed { error, .. }) = execution.ending() else { return false };
    let (scenario, settings) = (&history.scenario, history.scenario.settings());
    let Some(vendor) = scenario.vendor.filter(|_| UNKNOWN_ERRORS.contains(&error.as_str())) else { return false };
    if !(settings.watches && settings.has_table && own.definitions.all_have_the_rule()) {
        return true;
    }
    // Where the activity's own calls are the only cause, the worker has to see that.
    let has_other_cause = vendor.random_share > 0.0 || vendor.outages.is_some() || vendor.second_client > 0.0;
    let failed_at = ended_at(execution).unwrap();
    let has_recovered = |(_, other): (usize, &Execution)| {
        let is_that_error = |step: &Step| matches!(step, Step::Failed { error: it, .. } if it == error);
        let lately = other.history.iter().filter(|(at, _)| *at < failed_at && failed_at < *at + secs(3_600));
        lately.skip_while(|(_, step)| !is_that_error(step)).any(|(_, step)| *step == Step::Succeeded)
    };
    (has_other_cause || settings.activities.len() > 1) && !history.work_of(own).any(has_recovered)
}

/// Whether nothing can have touched it that a retry is there for.
fn is_calm(history: &History, own: &Own, execution: &Execution, input: &Input, requeues: bool) -> bool {
    let scenario = &history.scenario;
    // By then the invocations that met a fault, and the polls that killed ones left, are over.
    let is_disturbed = scenario.has_faults() || !scenario.commands.is_empty();
    let faults_end = if is_disturbed { FAULTS_END + scenario.timeout + secs(200) } else { secs(0) };
    let calm = faults_end.max(scenario.bad_release.as_ref().map_or(secs(0), |release| release.during.end));
    // Without requeue, a throttle and a turn that doesn't come spend a retry.
    let is_turned_away = !requeues && (scenario.vendor.is_some() || own.has_units);
    // The first failures with an error that the worker doesn't know go out under their own name.
    let may_fail_unknown = scenario.vendor.is_some_and(|it| it.signal == Signal::Unknown || it.threads.is_some());
    let may_hang = scenario.vendor.is_some_and(|vendor| vendor.hanging_share > 0.0);
    // Only a task that times out tells the worker of a new HeartbeatSeconds before the next reading is due.
    let is_unread = |at| (at..at + secs(310)).contains(&(execution.began - history.began));
    let needs_more_heartbeats = matches!(own.definitions, Definitions::HeartbeatLowered(at) if is_unread(at));
    let is_alone = own.batch_size <= 1 && (own.work == Work::Jobs || input.behaviour == Behaviour::Succeed);
    execution.began - history.began >= calm
        && !is_turned_away
        && is_alone
        && !may_hang
        && !may_fail_unknown
        && !needs_more_heartbeats
}

/// Whether a task in hand may have to wait then for longer than its own rate makes it.
fn may_wait(history: &History, own: &Own, at: Instant) -> bool {
    let scenario = &history.scenario;
    let is_limited = own.has_units || scenario.all_settings().any(|settings| settings.of(&own.arn).weight.is_some());
    // A task that overruns is a failure too, and can open the breaker.
    let has_failed = |(_, execution): (usize, &Execution)| {
        execution
            .history
            .iter()
            .any(|(when, step)| matches!(step, Step::Failed { .. } | Step::TimedOut) && *when < at + secs(300))
    };
    is_limited || own.groups.is_some() || history.work_of(own).any(has_failed)
}
