//! Rejections that come at random, whatever the pace. Only those beyond their normal share are a sign of a limit.
//!
//! `ProbeDown` measures that share. It counts only the calls that follow an accepted one, so an outage is one rejection
//! and not hundreds. Afterwards a cumulative sum watches for more, as in quality control: each rejection adds one, and
//! each call takes away a little more than the normal share.

use crate::lease::{Background, Pacing, Phase, ProbeDown};

/// A share that is this much above the measured one goes unnoticed, since the measure is rough.
const SLACK: f64 = 0.15;
/// The sum may reach the first of these, plus the second times the share. Luck alone gets there about once in 10,000 calls.
const TOLERATED_EXCESS: [f64; 2] = [2.0, 25.0];
/// A probe down that meets a higher share is still above a limit.
const HIGHEST_SHARE: f64 = 0.75;
/// A share above this is never taken for normal, because an input would then often fail many times in a row.
const HIGHEST_NORMAL_SHARE: f64 = 0.5;
/// A probe down may meet this many rejections more or fewer than their share, by luck alone.
const BAD_LUCK: f64 = 4.0;
/// A lower share cuts the pace too seldom to matter.
const LOWEST_SHARE: f64 = 0.01;
/// Earlier probes count for no more than this many calls, so that a change soon shows.
const MEMORY: f64 = 100.0;
/// A run of rejections that is rarer than this is not put down to luck.
const IMPROBABLE: f64 = 1e-4;
/// Two in a row are common just above a limit.
const SHORTEST_RUN: f64 = 3.0;

pub(super) fn share(background: Option<Background>) -> f64 {
    background.filter(|it| it.calls > 0.0).map_or(0.0, |it| HIGHEST_NORMAL_SHARE.min(it.rejections / it.calls))
}

pub(super) fn count_call(background: &mut Background) {
    background.excess = (background.excess - share(Some(*background)) - SLACK).max(0.0);
}

/// The call after a rejected one is not to count, but it started before the rejection came. So this `part` is taken back.
pub(super) fn discount(pacing: &mut Pacing, part: f64) {
    if let Some(Phase::ProbeDown(probe)) = pacing.pace.as_mut().map(|pace| &mut pace.phase) {
        probe.calls = (probe.calls - part).max(0.0);
    }
}

/// Counts this `part` of a call as rejected, and says whether that calls for a cut.
pub(super) fn is_one_too_many(pacing: &mut Pacing, part: f64, begins_run: bool) -> bool {
    if let Some(Phase::ProbeDown(probe)) = pacing.pace.as_mut().map(|pace| &mut pace.phase) {
        probe.rejections += if begins_run { part } else { 0.0 };
        let is_too_fast = probe.rejections > HIGHEST_SHARE * probe.calls + BAD_LUCK;
        pacing.background.take_if(|_| is_too_fast);
        return is_too_fast;
    }
    let tolerated = TOLERATED_EXCESS[0] + TOLERATED_EXCESS[1] * share(pacing.background);
    let Some(background) = &mut pacing.background else { return true };
    background.excess += part;
    let is_exceeded = background.excess > tolerated;
    if is_exceeded {
        background.excess = 0.0;
    }
    is_exceeded
}

/// With what this probe down has counted. Nothing if no rejection comes at random any more.
pub(super) fn after(earlier: Option<Background>, probe: ProbeDown) -> Option<Background> {
    let has_ended = probe.rejections == 0.0 && share(earlier) * probe.length >= BAD_LUCK;
    let weight = earlier.filter(|_| !has_ended).map_or(0.0, |it| it.calls.min(MEMORY));
    let rejections = weight * share(earlier) + probe.rejections;
    Some(Background { calls: weight + probe.length, rejections, excess: 0.0 })
        .filter(|it| share(Some(*it)) >= LOWEST_SHARE)
}

/// How many rejections in a row show that the API accepts no call at all.
pub(super) fn improbable_run(pacing: &Pacing) -> f64 {
    let highest_share = pacing.background.map_or(0.0, |it| share(Some(it)) + SLACK);
    SHORTEST_RUN.max(IMPROBABLE.ln() / highest_share.ln())
}
