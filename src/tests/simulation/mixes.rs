//! Which features and faults meet on one activity, and in how many seeds.

use std::collections::{BTreeMap, BTreeSet};

use super::definitions::Definitions;
use super::incidents::Kind;
use super::scenario::Scenario;
use super::settings::{Own, Work};
use crate::config::PollMode;
use crate::tests::remote::Signal;

/// The worker refuses these together, or one has no meaning beside the other.
const NEVER_TOGETHER: [(&str, &str); 17] = [
    ("jobs", "counted"),
    ("jobs", "batch"),
    ("jobs", "bucket"),
    ("jobs", "units"),
    ("jobs", "vendor"),
    ("jobs", "random"),
    ("jobs", "long-wait"),
    ("jobs", "too-large"),
    ("jobs", "unknown"),
    ("jobs", "slow-call"),
    ("jobs", "flaky"),
    ("jobs", "broken"),
    ("jobs", "older"),
    ("counted", "older"),
    ("named", "older"),
    ("long-wait", "unknown"),
    ("wait", "hang-up"),
];

fn features(scenario: &Scenario, index: usize, own: &Own) -> [(&'static str, bool); 41] {
    let settings = scenario.settings();
    let vendor = scenario.vendor.filter(|_| own.work != Work::Jobs);
    let has = |is_kind: fn(Kind) -> bool| scenario.incidents.iter().any(|incident| is_kind(incident.kind));
    [
        ("table", settings.has_table),
        ("requeue", own.requeues),
        ("breaker", own.breaker_failures > 0),
        ("rate", own.rate.is_some()),
        ("units", settings.counts_units(own)),
        ("named", own.weight.is_some()),
        ("groups", own.groups.is_some()),
        ("per-group", own.groups.is_some_and(|limits| limits != Default::default())),
        ("batch", own.batch_size > 0),
        ("bucket", own.has_bucket),
        ("jobs", own.work == Work::Jobs),
        ("counted", own.work == Work::CountedTasks),
        ("watch", settings.watches),
        ("contract", settings.leaves_it_to_machines && own.requeues),
        ("wait", settings.mode == PollMode::Wait),
        ("hang-up", settings.mode == PollMode::HangUp),
        ("daemon", scenario.daemons > 0),
        ("operator", scenario.commands.iter().any(|command| command.id == own.arn.as_str())),
        ("deploy", scenario.deploys.len() > 1),
        ("vendor", vendor.is_some()),
        ("random", vendor.is_some_and(|vendor| vendor.random_share > 0.0)),
        ("long-wait", vendor.is_some_and(|vendor| matches!(vendor.signal, Signal::RetryAfter(3..)))),
        ("too-large", vendor.is_some() && scenario.has_large_inputs),
        ("unknown", vendor.is_some_and(|vendor| vendor.signal == Signal::Unknown)),
        ("slow-call", vendor.is_some_and(|vendor| vendor.call_time > own.task_time)),
        ("flaky", vendor.is_some_and(|vendor| vendor.outages.is_some())),
        ("slow-host", scenario.host.is_some()),
        ("fast", settings.rates_of(own).any(|rate| rate > 20.0)),
        ("slow", settings.rates_of(own).any(|rate| rate < 0.02)),
        ("broken", scenario.may_have_broken_tenants(own)),
        ("older", own.definitions != Definitions::AsShipped),
        ("killer", scenario.killer.is_some() && settings.activities.iter().any(|own| own.work != Work::Jobs)),
        ("inputs", scenario.has_odd_inputs),
        ("release", scenario.bad_release.is_some() && index == 0),
        ("mishaps", scenario.mishaps > 0.0),
        ("kill", has(|kind| kind == Kind::Kill)),
        ("outage", has(|kind| matches!(kind, Kind::TableOutage(_)))),
        ("cut-off", has(|kind| matches!(kind, Kind::CutOff(_)))),
        ("freeze", has(|kind| kind == Kind::Freeze)),
        ("no-poll", has(|kind| matches!(kind, Kind::CannotPoll(_)))),
        ("no-tick", has(|kind| kind == Kind::NoInvocations)),
    ]
}

#[test]
fn every_pair_of_features_and_faults_meets() {
    let seeds = super::survey::seeds();
    let seeds = seeds.start..seeds.end.max(seeds.start + 10_000);
    let mut counts = BTreeMap::<_, usize>::new();
    for scenario in seeds.clone().map(Scenario::new) {
        let mut pairs = BTreeSet::new();
        for (index, own) in scenario.settings().activities.iter().enumerate() {
            let met = Vec::from_iter(features(&scenario, index, own).into_iter().filter(|(_, is_on)| *is_on));
            pairs.extend(met.iter().flat_map(|(one, _)| met.iter().map(|(other, _)| (*one, *other))));
        }
        pairs.into_iter().for_each(|pair| *counts.entry(pair).or_default() += 1);
    }
    let any = Scenario::new(0);
    let names = features(&any, 0, &any.settings().activities[0]).map(|(name, _)| name);
    println!("Of the seeds {seeds:?}, each row's name met those of the rows up to it, in their order, in this many:");
    for (row, one) in names.into_iter().enumerate() {
        let count = |other: &&str| counts.get(&(one, *other)).copied().unwrap_or(0);
        println!("{one:>9} {}", String::from_iter(names[..=row].iter().map(|other| format!("{:>6}", count(other)))));
        for other in &names[..row] {
            let is_possible = !NEVER_TOGETHER.iter().any(|pair| [(one, *other), (*other, one)].contains(pair));
            assert_eq!(count(other) >= 5, is_possible, "{one} and {other} met in {} seeds", count(other));
        }
    }
}
