//! Overlapping invocations with any mix of features and faults, on a paused clock. A seed decides everything.

// What a seed stands for.
mod definitions;
mod host;
mod incidents;
mod operator;
pub(super) mod random;
mod scenario;
mod settings;
mod tenants;
pub(super) mod vendors;

// Playing it out.
mod arrivals;
mod handler;
mod history;
mod process;
mod sabotage;
mod world;

// The checks.
mod capacity;
mod fleet;
mod jobs;
mod losses;
mod mixes;
mod progress;
mod promises;
mod rates;
mod stalls;
mod turns;

// Running many seeds.
pub(super) mod survey;

use super::network::Effect;
use super::rig::secs;
use crate::config::PollMode;
use crate::model::Error;
use crate::stand_in::execution::Step;
pub(super) use history::most_at_once;
use history::{Checked, History};
use incidents::Kind;
use sabotage::Sabotage;
use scenario::Scenario;

fn simulate(seed: u64, sabotage: Option<Sabotage>) -> History {
    on_paused_clock(seed, async { world::run(Scenario::new(seed), sabotage).await })
}

pub(super) fn on_paused_clock<T>(seed: u64, run: impl Future<Output = T>) -> T {
    // The worker's own jitter comes from here.
    fastrand::seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(run)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Promise {
    OfEachInvocation,
    Limits,
    NoLoss,
    AllEnd,
    NoStall,
    Progress,
    Capacity,
    FairTurns,
}

#[derive(Debug, PartialEq)]
struct Broken {
    promise: Promise,
    complaint: String,
}

/// Every promise that is broken, since a planted bug often breaks several.
fn broken_promises(history: &History) -> Vec<Broken> {
    let mut tasks = Vec::new();
    let mut of_invocations: Checked = Ok(());
    for invoked in &history.invocations {
        let held = history.held_by(invoked);
        let about = |broken| format!("{}, which ended at {:?}, {broken}", invoked.name, invoked.ended - history.began);
        of_invocations = of_invocations.and_then(|()| promises::hold(history, invoked, &held).map_err(about));
        tasks.extend(held);
    }
    let checks = [
        (Promise::OfEachInvocation, of_invocations),
        (Promise::Limits, fleet::limits_hold(history, &tasks)),
        (Promise::Limits, jobs::limits_hold(history, &tasks)),
        (Promise::NoLoss, losses::none(history)),
        (Promise::AllEnd, losses::all_end(history)),
        (Promise::NoStall, stalls::none(history, &tasks)),
        (Promise::Progress, progress::is_made(history, &tasks)),
        (Promise::Capacity, capacity::is_still_used(history)),
        (Promise::FairTurns, turns::are_fair(history, &tasks)),
    ];
    checks.into_iter().filter_map(|(promise, checked)| Some(Broken { promise, complaint: checked.err()? })).collect()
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
    assert_eq!(broken_promises(&history), [], "seed {seed}");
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
    assert_holds(11_607, could_reach, |history| {
        let frozen = history.invocations.iter().filter(|invoked| invoked.frozen.is_some());
        let is_handed_back =
            |step: &Step| matches!(step, Step::Failed { cause, .. } if cause.contains("the lease had expired"));
        frozen.flat_map(|invoked| history.held_by(invoked)).any(|task| task.verdict.is_some_and(is_handed_back))
    });
}

#[test]
fn a_tick_with_two_seconds_to_poll_takes_over_from_a_lapsed_holder() {
    let could_reach = |scenario: &Scenario| {
        let has_slow_rate = scenario.settings().activities[0].rate.is_some_and(|rate| (0.01..0.05).contains(&rate));
        has_slow_rate && scenario.polling_time == secs(2) && has_incident(scenario, Kind::CutOff(Effect::LoseReply))
    };
    assert_holds(43_992, could_reach, |history| {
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
    assert_holds(24, could_reach, |history| {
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

/// The search begins with the seed that caught it before, which only saves time.
#[track_caller]
fn assert_caught(sabotage: Sabotage, complaint: &str, likely_seed: u64) {
    let mut lossless = [likely_seed].into_iter().chain(0..100_000).filter(|seed| {
        let scenario = Scenario::new(*seed);
        scenario.settings().mode != PollMode::HangUp && sabotage.can_show_in(&scenario)
    });
    let is_caught =
        |seed| broken_promises(&simulate(seed, Some(sabotage))).iter().any(|it| it.complaint.contains(complaint));
    let seed = lossless.find(|seed| is_caught(*seed)).unwrap_or_else(|| panic!("no seed said {complaint:?}"));
    println!("seed {seed} caught {sabotage:?}");
}

macro_rules! it_catches {
    ($($name:ident: $sabotage:ident, $complaint:literal, $likely_seed:literal;)*) => {
        mod it_catches {
            $(#[test]
            fn $name() {
                super::assert_caught(super::Sabotage::$sabotage, $complaint, $likely_seed);
            })*
        }
    };
}

it_catches! {
    a_dropped_poll: DropPolls, "hung up on a poll", 0;
    a_missing_budget_check: BudgetNoTaskTime, "less than its guaranteed time", 1;
    heartbeats_that_stop_early: StopHeartbeats, "without a heartbeat", 0;
    a_lease_that_hides_its_holder: HideHolder, "the fleet passed", 1;
    a_hand_over_that_forgets_the_tasks_in_hand: HideFinishing, "the fleet passed its concurrency", 3;
    a_lease_that_a_dead_holder_keeps: HoldForLong, "stalled for", 12;
    a_take_over_that_forgets_the_slots_of_a_holder_that_is_cut_off: ForgetSlots, "the fleet passed its concurrency", 1_815;
    jobs_that_are_forgotten: ForgetJobs, "more jobs ran than the limit", 16;
    jobs_that_are_kept: KeepJobs, "a slot stayed taken", 16;
    jobs_that_are_renamed: RenameJobs, "a task started two jobs", 33;
    a_throttle_that_spends_a_retry: NeverRequeue, "was not requeued", 42;
    executions_that_a_bad_release_fails: NeverOpenBreaker, "did not succeed", 563;
    a_shared_concurrency_that_each_invocation_keeps_alone: KeepNamedLimitAlone, "the concurrency of limit:", 2;
    a_shared_rate_that_each_invocation_keeps_alone: KeepNamedLimitAlone, "the rate of limit:", 71;
    a_pause_that_is_ignored: IgnoreOperator, "polled during a pause", 9;
    an_override_that_is_ignored: IgnoreOperator, "the fleet passed the", 51;
    units_that_are_overspent: SpendTenfold, "passed the units", 368;
    a_group_that_passes_its_limits: MixGroups, ", group ", 22;
    a_group_that_waits_behind_a_backlog: OneGroup, "pass the group", 21_136;
}
