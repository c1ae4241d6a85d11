//! Overlapping invocations with any mix of features and faults, on a paused clock. A seed decides everything.

// What a seed stands for.
mod incidents;
mod operator;
mod random;
mod scenario;
mod settings;

// Playing it out.
mod handler;
mod history;
mod process;
mod sabotage;
mod world;

// The checks.
mod fleet;
mod jobs;
mod losses;
mod mixes;
mod promises;
mod stalls;
mod turns;

use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::time::Instant;

use super::network::{Effect, Record};
use super::rig::secs;
use crate::config::PollMode;
use crate::model::{Arn, Error};
use crate::stand_in::execution::Step;
pub(super) use history::most_at_once;
use history::{Checked, History};
use incidents::Kind;
use sabotage::Sabotage;
use scenario::Scenario;

fn simulate(seed: u64, sabotage: Option<Sabotage>) -> History {
    // The worker's own jitter comes from here.
    fastrand::seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(world::run(Scenario::new(seed), sabotage))
}

/// Every promise that is broken, since a planted bug often breaks several.
fn broken_promises(history: &History) -> Vec<String> {
    let mut tasks = Vec::new();
    let mut of_invocations: Checked = Ok(());
    for invoked in &history.invocations {
        let held = history.held_by(invoked);
        let about = |broken| format!("{}, which ended at {:?}, {broken}", invoked.name, invoked.ended - history.began);
        of_invocations = of_invocations.and_then(|()| promises::hold(history, invoked, &held).map_err(about));
        tasks.extend(held);
    }
    let checks = [
        of_invocations,
        fleet::limits_hold(history, &tasks),
        jobs::limits_hold(history, &tasks),
        losses::none(history),
        stalls::none(history, &tasks),
        turns::are_fair(history, &tasks),
    ];
    checks.into_iter().filter_map(Result::err).collect()
}

/// `SIMULATION_SEEDS` holds one seed, or a range like `0..100000`.
fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SIMULATION_SEEDS") else { return 0..60 };
    let number = |text: &str| text.trim().parse::<u64>().expect("SIMULATION_SEEDS should be like 7 or 0..1000");
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to))
}

/// Invocations, tasks that the worker received, calls that were spoiled, and 1 if the seed failed.
fn try_seed(seed: u64) -> [usize; 4] {
    let fail = |why: &str| {
        println!("seed {seed}: {why}\nReplay it with: SIMULATION_SEEDS={seed} cargo test --lib every_promise_holds");
        [0, 0, 0, 1]
    };
    let Ok(history) = catch_unwind(|| simulate(seed, None)) else { return fail("panicked") };
    if let Some(broken) = broken_promises(&history).first() {
        if seeds().count() == 1 {
            print_calls(&history, broken);
        }
        return fail(broken);
    }
    let calls = || history.invocations.iter().flat_map(|invocation| &invocation.calls);
    let summaries = history.invocations.iter().filter_map(|invocation| invocation.summary());
    let spoiled = calls().filter(|call| call.effect != Effect::Pass).count();
    [history.invocations.len(), summaries.map(|summary| summary.received as usize).sum(), spoiled, 0]
}

/// The calls of the invocation that a complaint names, or of all if it names none.
fn print_calls(history: &History, complaint: &str) {
    println!("{:?}", history.scenario);
    let time = |at: Option<Instant>| at.map(|at| at - history.began);
    let names_none = !history.invocations.iter().any(|invoked| complaint.contains(&invoked.name));
    for invoked in history.invocations.iter().filter(|invoked| names_none || complaint.contains(&invoked.name)) {
        let name = &invoked.name;
        for Record { op, effect, began, ended, fault, resource, token, .. } in &invoked.calls {
            let on = resource.as_ref().map_or("", Arn::name);
            let task = token.as_ref().and_then(|token| history.model.task_of(token.as_str()));
            println!(
                "{:?} to {:?}: {name} {op:?} {on} {task:?}, {effect:?}, {fault:?}",
                *began - history.began,
                time(*ended)
            );
        }
        for run in &invoked.runs {
            let task = history.model.task_of(run.token.as_str());
            println!("{:?} to {:?}: {name} runs {task:?}", run.began - history.began, time(run.ended));
        }
        let [began, stop, deadline] = [Some(invoked.began), invoked.told_to_stop, invoked.deadline].map(time);
        let result = invoked.result.as_ref().map(|result| result.as_ref().map(|summary| summary.stopped));
        println!(
            "{:?}: {name} ends as {result:?}, with {began:?}, {stop:?} and {deadline:?}",
            invoked.ended - history.began
        );
    }
}

#[test]
fn every_promise_holds() {
    let next = AtomicU64::new(seeds().start);
    let add = |sum: [usize; 4], more: [usize; 4]| std::array::from_fn(|index| sum[index] + more[index]);
    let share = || {
        let own_seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        own_seeds.take_while(|seed| seeds().contains(seed)).map(try_seed).fold([0; 4], add)
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let [invocations, tasks, faults, failed] = std::thread::scope(|scope| {
        let shares = Vec::from_iter((0..threads).map(|_| scope.spawn(share)));
        shares.into_iter().map(|share| share.join().unwrap()).fold([0; 4], add)
    });
    println!("seeds {:?}: {invocations} invocations, {tasks} tasks, {faults} faults", seeds());
    assert!(failed == 0, "{failed} seed(s) failed: see above");
    assert!(invocations > 0, "no seed was run");
}

/// For a case that few seeds reach. A change may lead the seed elsewhere, and then this looks for another.
#[track_caller]
fn assert_holds(seed: u64, could_reach: fn(&Scenario) -> bool, reaches: fn(&History) -> bool) {
    let history = simulate(seed, None);
    if !(could_reach(&history.scenario) && reaches(&history)) {
        let other =
            (0..200_000).filter(|seed| could_reach(&Scenario::new(*seed))).find(|it| reaches(&simulate(*it, None)));
        panic!("seed {seed} no longer reaches its case. Pin {other:?} in its place");
    }
    assert_eq!(broken_promises(&history), [""; 0], "seed {seed}");
}

fn has_incident(scenario: &Scenario, kind: Kind) -> bool {
    scenario.settings().has_table && scenario.incidents.iter().any(|incident| incident.kind == kind)
}

#[test]
fn a_holder_that_thaws_after_its_lease_has_lapsed_passes_no_rate() {
    let could_reach = |scenario: &Scenario| {
        let has_rate = scenario.settings().activities.iter().any(|own| own.rate.is_some());
        has_rate && has_incident(scenario, Kind::Freeze) && !scenario.settings().has_named_limit()
    };
    assert_holds(16_917, could_reach, |history| {
        let frozen = history.invocations.iter().filter(|invoked| invoked.frozen.is_some());
        let is_handed_back =
            |step: &Step| matches!(step, Step::Failed { cause, .. } if cause.contains("the lease had lapsed"));
        frozen.flat_map(|invoked| history.held_by(invoked)).any(|task| task.verdict.is_some_and(is_handed_back))
    });
}

#[test]
fn a_tick_with_two_seconds_to_poll_takes_over_from_a_lapsed_holder() {
    let could_reach = |scenario: &Scenario| {
        let has_slow_rate = scenario.settings().activities[0].rate == Some(0.03);
        has_slow_rate && scenario.polling_time == secs(2) && has_incident(scenario, Kind::CutOff(Effect::LoseReply))
    };
    assert_holds(10_419, could_reach, |history| {
        let activity = &history.scenario.settings().activities[0].arn;
        let pollers = Vec::from_iter(history.invocations.iter().filter(|it| it.polls_of(activity).next().is_some()));
        // It has polled, and has failed because it could not free the lease.
        let is_cut_off =
            |result: &Result<_, Error>| result.as_ref().is_err_and(|error| error.to_string().contains("dynamodb"));
        let cut_off = pollers.iter().filter(|it| it.result.as_ref().is_some_and(is_cut_off)).map(|it| it.began).min();
        cut_off.is_some_and(|began| pollers.iter().any(|next| next.deadline.is_some() && next.began > began))
    });
}

#[test]
fn a_job_whose_item_got_no_clear_reply_leaves_no_token_behind() {
    let could_reach = |scenario: &Scenario| scenario.settings().has_jobs() && scenario.mishaps > 0.0;
    assert_holds(1_874, could_reach, |history| {
        let mut steps = history.model.executions.iter().flat_map(|execution| &execution.history);
        steps.any(|(_, step)| matches!(step, Step::Failed { cause, .. } if cause.contains("because its job can't be")))
    });
}

#[test]
fn a_seed_replays_exactly() {
    let steps = |seed| {
        let history = simulate(seed, None);
        let steps = history.model.executions.iter().flat_map(|execution| &execution.history);
        steps.map(|(at, step)| (*at - history.began, step.clone())).collect::<Vec<(_, Step)>>()
    };
    (4..7).for_each(|seed| assert!(steps(seed) == steps(seed) && steps(seed) != steps(seed + 1), "seed {seed}"));
}

#[track_caller]
fn assert_caught(sabotage: Sabotage, complaint: &str) {
    let mut lossless = (0..100_000).filter(|seed| {
        let scenario = Scenario::new(*seed);
        scenario.settings().mode != PollMode::HangUp && sabotage.can_show_in(&scenario)
    });
    let is_caught = |seed| broken_promises(&simulate(seed, Some(sabotage))).iter().any(|it| it.contains(complaint));
    let seed = lossless.find(|seed| is_caught(*seed)).unwrap_or_else(|| panic!("no seed said {complaint:?}"));
    println!("seed {seed} caught {sabotage:?}");
}

macro_rules! it_catches {
    ($($name:ident: $sabotage:ident, $complaint:literal;)*) => {
        mod it_catches {
            $(#[test]
            fn $name() {
                super::assert_caught(super::Sabotage::$sabotage, $complaint);
            })*
        }
    };
}

it_catches! {
    a_dropped_poll: DropPolls, "hung up on a poll";
    a_missing_budget_check: BudgetNoTaskTime, "less than its guaranteed time";
    heartbeats_that_stop_early: StopHeartbeats, "without a heartbeat";
    a_lease_that_hides_its_holder: HideHolder, "the fleet passed";
    a_hand_over_that_forgets_the_tasks_in_hand: HideFinishing, "the fleet passed its concurrency";
    a_lease_that_a_dead_holder_keeps: HoldForLong, "stalled for";
    a_take_over_that_forgets_the_slots_of_a_holder_that_is_cut_off: ForgetSlots, "the fleet passed its concurrency";
    jobs_that_are_forgotten: ForgetJobs, "more jobs ran than the limit";
    jobs_that_are_kept: KeepJobs, "a slot stayed taken";
    jobs_that_are_renamed: RenameJobs, "a task started two jobs";
    a_throttle_that_spends_a_retry: NeverRequeue, "was not requeued";
    executions_that_a_bad_release_fails: NeverOpenBreaker, "did not succeed";
    a_shared_concurrency_that_each_invocation_keeps_alone: KeepNamedLimitAlone, "the concurrency of limit:";
    a_shared_rate_that_each_invocation_keeps_alone: KeepNamedLimitAlone, "the rate of limit:";
    a_pause_that_is_ignored: IgnoreOperator, "polled during a pause";
    an_override_that_is_ignored: IgnoreOperator, "the fleet passed the";
    units_that_are_overspent: SpendTenfold, "passed the units";
    a_group_that_passes_its_limits: MixGroups, ", group ";
    a_group_that_waits_behind_a_backlog: OneGroup, "pass the group";
}
