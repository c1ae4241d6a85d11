//! The kinds of scenario in which the worker is known to break a promise.
//! docs/internals/contributing.md lists them.
//!
//! Each names the promises that it may break, and all others hold there too. A limit is never among them. A test
//! replays each one's seed, so an entry has to go once its fault is mended.

use super::definitions::Definitions;
use super::handler::Behaviour;
use super::history::History;
use super::settings::Own;
use super::{Broken, Promise, broken_promises, simulate};
use crate::stand_in::vendor::Limit;
use crate::tests::remote::Signal;
use crate::tests::rig::secs;

pub(super) struct KnownFailure {
    pub(super) name: &'static str,
    pub(super) applies: fn(&History) -> bool,
    breaks: &'static [Promise],
    seed: u64,
}

pub(super) const ALL: [KnownFailure; 6] = [
    KnownFailure {
        name: "bad inputs keep a breaker open that probes one task at a time",
        applies: |history| {
            let is_bad = |id: usize| history.input_of(id).is_none_or(|input| input.behaviour != Behaviour::Succeed);
            let has_no_time_for_more = history.scenario.polling_time <= secs(2);
            let probes_one_by_one = |own: &&Own| own.breaker_failures > 0 && (!own.requeues || has_no_time_for_more);
            let activities = history.scenario.settings().activities.iter();
            activities.filter(probes_one_by_one).any(|own| history.work_of(own).any(|(id, _)| is_bad(id)))
        },
        // A wait of hours can outlast the simulation.
        breaks: &[Promise::Progress, Promise::AllEnd],
        seed: 437,
    },
    KnownFailure {
        name: "the vendor does two of these: rejects calls at random, has outages, and asks for long waits",
        applies: |history| {
            history.scenario.vendor.is_some_and(|vendor| {
                let asks_for_long_waits = matches!(vendor.signal, Signal::RetryAfter(4..));
                let habits = [vendor.random_share > 0.0, vendor.outages.is_some(), asks_for_long_waits];
                habits.into_iter().filter(|has| *has).count() >= 2
            })
        },
        breaks: &[Promise::Capacity],
        seed: 137,
    },
    KnownFailure {
        name: "the vendor counts calls by the minute, and has outages",
        applies: |history| {
            history.scenario.vendor.is_some_and(|vendor| {
                let counts_by_the_minute =
                    matches!(vendor.limit, Limit::FixedWindow { window, .. } if window >= secs(60));
                counts_by_the_minute && vendor.outages.is_some()
            })
        },
        breaks: &[Promise::Capacity],
        seed: 13_644,
    },
    KnownFailure {
        name: "the vendor turns calls away with an error that the worker doesn't know",
        applies: |history| history.scenario.vendor.is_some_and(|vendor| vendor.signal == Signal::Unknown),
        breaks: &[Promise::NoLoss, Promise::AllEnd, Promise::Progress, Promise::Capacity],
        seed: 93,
    },
    KnownFailure {
        name: "the vendor only gets slow, until calls time out",
        applies: |history| history.scenario.vendor.is_some_and(|vendor| vendor.threads.is_some()),
        breaks: &[Promise::NoLoss, Promise::AllEnd, Promise::Progress, Promise::Capacity],
        seed: 502,
    },
    KnownFailure {
        name: "one watched machine passes over bad rows, which turns the breaker off for the others",
        applies: |history| {
            history.scenario.settings().activities[0].definitions == Definitions::SecondPassesOverBadRows
                && history.scenario.bad_release.is_some()
        },
        breaks: &[Promise::NoLoss],
        seed: 5_582,
    },
];

impl KnownFailure {
    pub(super) fn explains(&self, history: &History, promise: Promise) -> bool {
        self.breaks.contains(&promise) && (self.applies)(history)
    }
}

/// Whether any known failure explains it.
pub(super) fn is_known(history: &History, broken: &Broken) -> bool {
    ALL.iter().any(|known| known.explains(history, broken.promise))
}

/// The known failure that alone explains a promise that is broken here.
pub(super) fn shown_by(history: &History, broken: &[Broken]) -> Option<usize> {
    broken.iter().find_map(|broken| {
        let explaining = Vec::from_iter((0..ALL.len()).filter(|it| ALL[*it].explains(history, broken.promise)));
        (explaining.len() == 1).then(|| explaining[0])
    })
}

#[test]
fn each_still_fails_by_itself_with_its_seed() {
    let no_longer_fails = |(index, known): &(usize, &KnownFailure)| {
        let history = simulate(known.seed, None);
        shown_by(&history, &broken_promises(&history)) != Some(*index)
    };
    let stale = Vec::from_iter(ALL.iter().enumerate().filter(no_longer_fails).map(|(_, known)| known.name));
    assert!(stale.is_empty(), "pin another seed that every_promise_holds prints, or remove the entry, for {stale:?}");
}
