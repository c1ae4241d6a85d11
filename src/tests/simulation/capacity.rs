//! The share of the vendor's capacity that a sustained load uses, early and late. A pace must not wear down.

use std::ops::Range;

use super::history::{Checked, History, require};
use super::scenario::Load;
use crate::tests::rig::secs;

/// In minutes. The first few are left to find the pace.
const EARLY: Range<u32> = 2..12;
const LATE: Range<u32> = 30..40;

#[derive(Clone, Copy)]
pub(super) struct Shares {
    pub(super) early: f64,
    pub(super) late: f64,
}

pub(super) fn shares(history: &History) -> Option<Shares> {
    let scenario = &history.scenario;
    let vendor = scenario.vendor.filter(|_| scenario.load == Load::Sustained)?;
    let share = |minutes: Range<u32>| {
        let span = history.began + secs(60 * minutes.start)..history.began + secs(60 * minutes.end);
        let accepted = history.vendors_calls.iter().filter(|call| call.is_accepted && span.contains(&call.at));
        let capacity = vendor.capacity(scenario.settings().activities[0].concurrency);
        accepted.count() as f64 / (capacity * (span.end - span.start).as_secs_f64())
    };
    Some(Shares { early: share(EARLY), late: share(LATE) })
}

pub(super) fn is_still_used(history: &History) -> Checked {
    let Some(Shares { early, late }) = shares(history) else { return Ok(()) };
    require!(late >= early / 3.0, "the share of the vendor's capacity wore down from {early:.2} to {late:.2}");
    Ok(())
}

/// Prints the median and the worst tenth.
pub(super) fn print(title: &str, all: &[Shares]) {
    let spread = |share: fn(&Shares) -> f64| {
        let mut shares = Vec::from_iter(all.iter().map(|it| 100.0 * share(it)));
        shares.sort_by(f64::total_cmp);
        format!("{:.0}% in the median and {:.0}% in the worst tenth", shares[all.len() / 2], shares[all.len() / 10])
    };
    if !all.is_empty() {
        println!("{title}, {} runs: early {}, late {}", all.len(), spread(|it| it.early), spread(|it| it.late));
    }
}
