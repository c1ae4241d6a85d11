//! Runs many seeds, and says what they came to.

use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::time::Instant;

use super::capacity::{self, Shares};
use super::history::History;
use super::{broken_promises, simulate};
use crate::model::Arn;
use crate::tests::network::{Effect, Record};

#[derive(Default)]
struct Totals {
    invocations: usize,
    tasks: u64,
    spoiled_calls: usize,
    failed_seeds: usize,
    /// Of the sustained loads.
    shares: Vec<Shares>,
}

/// `SIMULATION_SEEDS` holds one seed, or a range like `0..100000`.
pub(in crate::tests) fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SIMULATION_SEEDS") else { return 0..60 };
    let number = |text: &str| text.trim().parse::<u64>().expect("SIMULATION_SEEDS should be like 7 or 0..1000");
    text.split_once("..").map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to))
}

fn try_seed(seed: u64, totals: &Mutex<Totals>) {
    let fail = |why: &str| {
        println!("seed {seed}: {why}\nReplay it with: SIMULATION_SEEDS={seed} cargo test --lib every_promise_holds");
        totals.lock().unwrap().failed_seeds += 1;
    };
    let checked = catch_unwind(|| {
        let history = simulate(seed, None);
        (broken_promises(&history), history)
    });
    let Ok((broken, history)) = checked else { return fail("panicked") };
    if let Some(first) = broken.first().filter(|_| seeds().count() == 1) {
        print_calls(&history, &first.complaint);
    }
    if !broken.is_empty() {
        return fail(
            &Vec::from_iter(broken.iter().map(|it| format!("{:?}: {}", it.promise, it.complaint))).join("\n  and "),
        );
    }

    let mut totals = totals.lock().unwrap();
    let calls = history.invocations.iter().flat_map(|invocation| &invocation.calls);
    totals.spoiled_calls += calls.filter(|call| call.effect != Effect::Pass).count();
    totals.invocations += history.invocations.len();
    totals.tasks += history.invocations.iter().filter_map(|it| Some(it.summary()?.received)).sum::<u64>();
    totals.shares.extend(capacity::shares(&history));
}

/// The calls of the invocation that a complaint begins with, or else of all.
fn print_calls(history: &History, complaint: &str) {
    println!("{:?}", history.scenario);
    let time = |at: Option<Instant>| at.map(|at| at - history.began);
    let names_none = !history.invocations.iter().any(|invoked| complaint.starts_with(&invoked.name));
    for invoked in history.invocations.iter().filter(|invoked| names_none || complaint.starts_with(&invoked.name)) {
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

/// Runs the seeds on all cores.
pub(in crate::tests) fn for_each_seed(run: impl Fn(u64) + Sync) {
    let next = AtomicU64::new(seeds().start);
    let take_share = || {
        let own_seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        own_seeds.take_while(|seed| seeds().contains(seed)).for_each(&run);
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(take_share)));
}

#[test]
fn every_promise_holds() {
    let totals = Mutex::<Totals>::default();
    for_each_seed(|seed| try_seed(seed, &totals));

    let Totals { invocations, tasks, spoiled_calls, failed_seeds, shares } = totals.into_inner().unwrap();
    println!("seeds {:?}: {invocations} invocations, {tasks} tasks, {spoiled_calls} faults", seeds());
    capacity::print("capacity used", &shares);
    assert!(failed_seeds == 0, "{failed_seeds} seed(s) failed: see above");
    assert!(invocations > 0, "no seed was run");
}
