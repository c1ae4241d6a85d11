//! Overlapping invocations under faults, on a paused clock. A seed decides everything.

mod checks;
mod fleet;
mod handler;
mod incidents;
mod jobs;
mod losses;
mod sabotage;
mod scenario;
mod sharing;
mod stalls;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;

use tokio::time::Instant;

use super::network::{Effect, Record};
use crate::config::PollMode;
use crate::model::Arn;
use crate::stand_in::execution::Step;
pub(super) use checks::most_at_once;
use incidents::Kind;
use sabotage::Sabotage;
use scenario::Scenario;
use world::History;

fn simulate(seed: u64, sabotage: Option<Sabotage>) -> History {
    on_paused_clock(seed, world::run(Scenario::new(seed), sabotage))
}

fn on_paused_clock<T>(seed: u64, simulation: impl Future<Output = T>) -> T {
    // The backoff's jitter comes from here.
    fastrand::seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(simulation)
}

/// `SIMULATION_SEEDS` holds one seed, or a range like `0..100000`.
fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SIMULATION_SEEDS") else { return 0..30 };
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
    if let Err(broken) = checks::all(&history) {
        if seeds().count() == 1 {
            print_calls(&history, &broken);
        }
        return fail(&format!("{broken}\n{:?}", history.scenario));
    }
    let calls = || history.invocations.iter().flat_map(|invocation| &invocation.calls);
    let summaries = history.invocations.iter().filter_map(|invocation| invocation.summary());
    let spoiled = calls().filter(|call| call.effect != Effect::Pass).count();
    [history.invocations.len(), summaries.map(|summary| summary.received as usize).sum(), spoiled, 0]
}

/// The calls of the invocation that a complaint names, or of all if it names none.
fn print_calls(history: &History, complaint: &str) {
    let time = |at: Option<Instant>| at.map(|at| at - history.began);
    let names_none = !history.invocations.iter().any(|invoked| complaint.contains(&invoked.name));
    for invoked in history.invocations.iter().filter(|invoked| names_none || complaint.contains(&invoked.name)) {
        for Record { op, effect, began, ended, fault, resource, .. } in &invoked.calls {
            let on = resource.as_ref().map_or("a task", Arn::name);
            println!("{:?} to {:?}: {op:?} on {on}, {effect:?}, {fault:?}", *began - history.began, time(*ended));
        }
        println!("stop {:?}, deadline {:?}, {:?}", time(invoked.told_to_stop), time(invoked.deadline), invoked.result);
    }
}

/// Tries every seed, on every core, and adds up the counts that each gives.
fn for_all_seeds<const N: usize>(try_seed: fn(u64) -> [usize; N]) -> [usize; N] {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let add = |sum: [usize; N], more: [usize; N]| std::array::from_fn(|index| sum[index] + more[index]);
    std::thread::scope(|scope| {
        let share = |first| scope.spawn(move || seeds().skip(first).step_by(threads).map(try_seed).fold([0; N], add));
        let shares = Vec::from_iter((0..threads).map(share));
        shares.into_iter().map(|share| share.join().unwrap()).fold([0; N], add)
    })
}

#[test]
fn no_execution_is_lost() {
    let [executions, requeues, failed] = for_all_seeds(|seed| match on_paused_clock(seed, losses::run(seed, true)) {
        Ok([executions, requeues]) => [executions, requeues, 0],
        Err(why) => {
            println!(
                "seed {seed}: {why}\nReplay it with: SIMULATION_SEEDS={seed} cargo test --lib no_execution_is_lost"
            );
            [0, 0, 1]
        }
    });
    println!("seeds {:?}: {executions} executions, {requeues} requeues", seeds());
    assert!(failed == 0, "{failed} seed(s) failed: see above");
    assert!(executions > 0, "no seed was run");
}

#[test]
fn it_catches_the_executions_that_are_lost_without_requeue() {
    let loses =
        |seed| on_paused_clock(seed, losses::run(seed, false)).is_err_and(|why| why.contains("did not succeed"));
    assert!((0..2_000).any(loses));
}

#[test]
fn a_named_limit_is_never_passed() {
    let [calls, failed] = for_all_seeds(|seed| match on_paused_clock(seed, sharing::run(seed, true)) {
        Ok(calls) => [calls, 0],
        Err(why) => {
            println!(
                "seed {seed}: {why}\nReplay it with: SIMULATION_SEEDS={seed} cargo test --lib a_named_limit_is_never"
            );
            [0, 1]
        }
    });
    println!("seeds {:?}: {calls} calls", seeds());
    assert!(failed == 0, "{failed} seed(s) failed: see above");
    assert!(calls > 0, "no seed was run");
}

#[test]
fn it_catches_a_named_limit_that_each_invocation_keeps_by_itself() {
    for complaint in ["passed the concurrency", "passed the rate"] {
        let fails = |seed| on_paused_clock(seed, sharing::run(seed, false)).is_err_and(|why| why.contains(complaint));
        assert!((0..2_000).any(fails), "no seed said {complaint:?}");
    }
}

#[test]
fn a_limit_holds_over_jobs() {
    let [jobs, kills, failed] = for_all_seeds(|seed| match on_paused_clock(seed, jobs::run(seed, None)) {
        Ok([jobs, kills]) => [jobs, kills, 0],
        Err(why) => {
            println!("seed {seed}: {why}\nReplay it with: SIMULATION_SEEDS={seed} cargo test --lib holds_over_jobs");
            [0, 0, 1]
        }
    });
    println!("seeds {:?}: {jobs} jobs, {kills} kills", seeds());
    assert!(failed == 0, "{failed} seed(s) failed: see above");
    assert!(jobs > 0, "no seed was run");
}

#[test]
fn it_catches_jobs_that_are_forgotten_kept_or_renamed() {
    for (sabotage, complaint) in [
        (Sabotage::ForgetJobs, "more jobs ran than the limit"),
        (Sabotage::KeepJobs, "a slot stayed taken"),
        (Sabotage::RenameJobs, "a task started two jobs"),
    ] {
        let fails =
            |seed| on_paused_clock(seed, jobs::run(seed, Some(sabotage))).is_err_and(|why| why.contains(complaint));
        assert!((0..500).any(fails), "no seed said {complaint:?}");
    }
}

#[test]
fn every_promise_holds() {
    let [invocations, tasks, faults, failed] = for_all_seeds(try_seed);
    println!("seeds {:?}: {invocations} invocations, {tasks} tasks, {faults} faults", seeds());
    assert!(failed == 0, "{failed} seed(s) failed: see above");
    assert!(invocations > 0, "no seed was run");
}

/// For a case that few seeds reach. The incident shows that the seed still stands for that case.
#[track_caller]
fn assert_holds(seed: u64, incident: Kind) {
    let history = simulate(seed, None);
    assert!(history.scenario.incidents.iter().any(|it| it.kind == incident), "seed {seed} has no {incident:?}");
    assert_eq!(checks::all(&history), Ok(()), "seed {seed}");
}

#[test]
fn a_holder_that_thaws_after_its_lease_has_lapsed_passes_no_rate() {
    for seed in [9_947, 15_272, 19_358] {
        assert_holds(seed, Kind::Freeze);
    }
}

#[test]
fn a_tick_with_two_seconds_to_poll_takes_over_from_a_lapsed_holder() {
    assert_holds(17_381, Kind::CutOff(Effect::LoseReply));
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
    let mut lossless = (0..2_000).filter(|seed| {
        let scenario = Scenario::new(*seed);
        scenario.mode != PollMode::HangUp && sabotage.can_show_in(&scenario)
    });
    let is_caught = |seed| checks::all(&simulate(seed, Some(sabotage))).is_err_and(|broken| broken.contains(complaint));
    let seed = lossless.find(|seed| is_caught(*seed)).unwrap_or_else(|| panic!("no seed said {complaint:?}"));
    println!("seed {seed} caught it");
}

#[test]
fn it_catches_a_dropped_poll() {
    assert_caught(Sabotage::DropPolls, "hung up on a poll");
}

#[test]
fn it_catches_a_missing_budget_check() {
    assert_caught(Sabotage::BudgetNoTaskTime, "less than its guaranteed time");
}

#[test]
fn it_catches_heartbeats_that_stop_early() {
    assert_caught(Sabotage::StopHeartbeats, "without a heartbeat");
}

#[test]
fn it_catches_a_lease_that_hides_its_holder() {
    assert_caught(Sabotage::HideHolder, "the fleet passed");
}

#[test]
fn it_catches_a_hand_over_that_forgets_the_tasks_in_hand() {
    assert_caught(Sabotage::HideFinishing, "the fleet passed its concurrency");
}

#[test]
fn it_catches_a_lease_that_a_dead_holder_keeps() {
    assert_caught(Sabotage::HoldForLong, "stalled for");
}

#[test]
fn it_catches_a_take_over_that_forgets_the_slots_of_a_holder_that_is_cut_off() {
    assert_caught(Sabotage::ForgetSlots, "the fleet passed its concurrency");
}
