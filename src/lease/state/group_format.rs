//! Maps the groups' state to attributes. A thousand groups share one item, so names are short and values are lists.
//!
//! The words of a pause's cause are not stored, and of the breaker's separate streaks only the first and the latest.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::backoff::{Backoff, Round};
use super::breaker::{Breaker, CallSeq, FailureStreak};
use super::groups::{Failing, StoredGroup, StoredGroups};
use super::merge::is_default;
use super::overrides::Overrides;
use super::pace::{Background, Cycle, Pacing, ProbeDown, StoredPace, Window};
use super::pause::{Pause, PauseKind};
use super::scope::{Operator, ScopeState};
use crate::config::Limits;
use crate::lease::clock::Millis;
use crate::lease::digest::Digest;
use crate::model::cut;

const MAX_ERROR_BYTES: usize = 32;
/// Fractions are stored as whole numbers of these parts, which are short.
const PARTS: f64 = 10_000.0;

/// The attributes at the top of the item.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct TopLevel {
    groups: Held,
    more_failing_groups: BTreeSet<u32>,
    #[serde(skip_serializing_if = "VecDeque::is_empty")]
    sound_groups: VecDeque<u32>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Held {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    held: BTreeMap<Digest, Packed>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    throttled: Vec<Throttle>,
}

#[derive(Deserialize, Serialize)]
struct Throttle {
    group: Digest,
    at: Millis,
    /// An earlier release lists long waits here too, and requires the attribute. Those now only mark the group as failing.
    has_long_wait: bool,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Packed {
    #[serde(rename = "n")]
    name: Arc<str>,
    #[serde(rename = "u")]
    kept_until: Millis,
    #[serde(rename = "a", skip_serializing_if = "is_default")]
    failing: Option<[Millis; 2]>,

    #[serde(rename = "o", skip_serializing_if = "is_default")]
    operators_pause_end: Option<Millis>,
    /// The concurrency and the rate, each with its end.
    #[serde(rename = "l", skip_serializing_if = "is_default")]
    overrides: [Option<(u64, Option<Millis>)>; 2],
    #[serde(rename = "z", skip_serializing_if = "is_default")]
    resumed_at: Millis,

    #[serde(rename = "h", skip_serializing_if = "is_default")]
    ignore_through: CallSeq,
    #[serde(rename = "f", skip_serializing_if = "is_default")]
    failures: u32,
    #[serde(rename = "r", skip_serializing_if = "is_default")]
    latest_streak: Option<(CallSeq, u32)>,
    #[serde(rename = "e", skip_serializing_if = "is_default")]
    open_error: Option<String>,
    #[serde(rename = "c", skip_serializing_if = "is_default")]
    has_no_credit: bool,

    #[serde(rename = "w", skip_serializing_if = "is_default")]
    pause_end: Option<Millis>,
    /// For each cause of a backoff: the length of the latest pause, and the size of the next round.
    #[serde(rename = "b", skip_serializing_if = "is_default")]
    breaker_backoff: Option<(Millis, usize)>,
    #[serde(rename = "t", skip_serializing_if = "is_default")]
    throttle_backoff: Option<(Millis, usize)>,
    #[serde(rename = "q", skip_serializing_if = "is_default")]
    round: Option<(Millis, Millis, usize, bool)>,

    /// The pace, its ceiling and its floor, and when it was last throttled.
    #[serde(rename = "p", skip_serializing_if = "is_default")]
    pace: Option<[u64; 4]>,
    /// Whether it has a long window, its last burst, its wait, two numbers that are not used, and its batch size.
    #[serde(rename = "v", skip_serializing_if = "is_default")]
    pace_details: [u64; 6],
    #[serde(rename = "d", skip_serializing_if = "is_default")]
    probe_down: Option<[u64; 4]>,
    #[serde(rename = "k", skip_serializing_if = "is_default")]
    background: Option<[u64; 3]>,
    #[serde(rename = "i", skip_serializing_if = "is_default")]
    cruise: Option<u64>,
    #[serde(rename = "y", skip_serializing_if = "is_default")]
    cycle: Option<(Millis, Millis, usize)>,
    #[serde(rename = "x", skip_serializing_if = "is_default")]
    window: Option<Window>,
}

pub(super) fn serialize<S: Serializer>(groups: &StoredGroups, serializer: S) -> Result<S::Ok, S::Error> {
    let held = groups.each.iter().map(|(digest, group)| (*digest, pack(group))).collect();
    let throttle = |&(group, at)| Throttle { group, at, has_long_wait: false };
    let throttled = groups.unexplained_throttles.iter().map(throttle).collect();
    TopLevel {
        groups: Held { held, throttled },
        more_failing_groups: groups.more_failing.clone(),
        sound_groups: groups.sound.clone(),
    }
    .serialize(serializer)
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<StoredGroups, D::Error> {
    let TopLevel { groups, more_failing_groups, sound_groups } = TopLevel::deserialize(deserializer)?;
    let each = groups.held.into_iter().map(|(digest, packed)| (digest, unpack(packed))).collect();
    let short_waits = groups.throttled.into_iter().filter(|throttle| !throttle.has_long_wait);
    let unexplained_throttles = short_waits.map(|throttle| (throttle.group, throttle.at)).collect();
    Ok(StoredGroups { each, unexplained_throttles, more_failing: more_failing_groups, sound: sound_groups })
}

/// Rounded down, so that a stored rate is never faster than the real one.
fn to_parts(fraction: f64) -> u64 {
    (fraction * PARTS + 1e-6) as u64
}

fn from_parts(parts: u64) -> f64 {
    parts as f64 / PARTS
}

fn pack(group: &StoredGroup) -> Packed {
    // No limit on units applies to a group.
    let ScopeState { operator, breaker, backoff, pacing, units: _ } = &group.state;
    let (limits, [concurrency_end, rate_end, _]) = (operator.overrides.at(0), operator.overrides.ends());
    let has_failures = group.state.is_breaker_open() || breaker.longest_streak() > 0;
    let pace = pacing.pace.clone().map(StoredPace::from);
    let pace = pace.as_ref();
    let rate = |rate: Option<f64>| rate.map_or(0, to_parts);
    Packed {
        name: group.name.clone(),
        kept_until: group.kept_until,
        failing: group.failing.map(|failing| [failing.since, failing.latest].map(CallSeq::started)),

        operators_pause_end: operator.pause.as_ref().map(Pause::end),
        overrides: [
            limits.concurrency.map(|slots| (slots as u64, concurrency_end)),
            limits.tasks_per_second.map(|rate| (to_parts(rate), rate_end)),
        ],
        resumed_at: operator.resumed_at,

        ignore_through: if has_failures { breaker.ignore_through } else { CallSeq::default() },
        failures: breaker.failures,
        latest_streak: breaker.later_streaks.last().map(|streak| (streak.first, streak.failures)),
        open_error: breaker.open_error.as_ref().map(|error| cut(error, MAX_ERROR_BYTES).to_owned()),
        has_no_credit: breaker.has_no_credit,

        pause_end: backoff.pause.as_ref().map(Pause::end),
        breaker_backoff: backoff.breaker_pause.map(|length| (length, backoff.breaker_probes)),
        throttle_backoff: backoff.throttle_pause.map(|length| (length, backoff.throttle_probes)),
        round: backoff.round.as_ref().map(|it| (it.began, it.last_failure, it.failed_tasks, it.has_hung)),

        pace: pace.map(|it| [to_parts(it.per_second), rate(it.ceiling), rate(it.floor), it.throttled_at]),
        pace_details: pace.map_or([0; 6], |it| {
            let [last_burst, batch_size] = [it.last_burst, it.batch_size.unwrap_or(0)].map(|count| count as u64);
            [it.has_long_window.into(), last_burst, it.wait, 0, 0, batch_size]
        }),
        probe_down: pace.and_then(|it| it.dip).map(|it| [it.length, it.back_to, it.calls, it.rejections].map(to_parts)),
        cruise: pace.and_then(|it| it.cruise).map(|calls| calls as u64),
        cycle: pace.and_then(|it| it.cycle).map(|it| (it.began, it.last_success, it.calls)),
        background: pacing.background.map(|it| [it.calls, it.rejections, it.excess].map(to_parts)),
        window: pacing.window,
    }
}

fn unpack(packed: Packed) -> StoredGroup {
    let state = ScopeState {
        operator: packed.operator(),
        breaker: packed.breaker(),
        backoff: packed.backoff(),
        pacing: packed.pacing(),
        ..ScopeState::default()
    };
    let stored = packed.failing.map(|times| times.map(|started| CallSeq::new(started, 0)));
    // An earlier release doesn't store this, and drops it when it writes. The rest of the state shows it well enough.
    let has_failed = state.backoff.cause().is_some() || state.breaker.longest_streak() > 0;
    let [since, latest] = stored.unwrap_or([packed.ignore_through; 2]);
    let failing = (stored.is_some() || has_failed).then_some(Failing { since, latest });
    StoredGroup { name: packed.name, kept_until: packed.kept_until, failing, state }
}

impl Packed {
    fn operator(&self) -> Operator {
        let mut overrides = Overrides::default();
        if let Some((slots, end)) = self.overrides[0] {
            overrides.set(Limits { concurrency: Some(slots as usize), ..Limits::default() }, end, 0);
        }
        if let Some((rate @ 1.., end)) = self.overrides[1] {
            overrides.set(Limits { tasks_per_second: Some(from_parts(rate)), ..Limits::default() }, end, 0);
        }
        let pause = self.operators_pause_end.map(|end| Pause::by_operator((end < Millis::MAX).then_some(end)));
        Operator { pause, overrides, resumed_at: self.resumed_at }
    }

    fn breaker(&self) -> Breaker {
        Breaker {
            ignore_through: self.ignore_through,
            failures: self.failures,
            later_streaks: Vec::from_iter(
                self.latest_streak.map(|(first, failures)| FailureStreak { first, failures }),
            ),
            open_error: self.open_error.clone(),
            has_no_credit: self.has_no_credit,
            ..Breaker::default()
        }
    }

    fn backoff(&self) -> Backoff {
        let (kind, cause) = match &self.open_error {
            Some(_) if self.has_no_credit => (PauseKind::Breaker, "its account has no credit left".to_owned()),
            Some(error) => (PauseKind::Breaker, format!("its circuit breaker is open after {error}")),
            None => (PauseKind::Api, "the API has throttled it".to_owned()),
        };
        let round = |(began, last_failure, failed_tasks, has_hung)| {
            let kind = if self.throttle_backoff.is_some() { PauseKind::Api } else { kind };
            Round { kind, cause: cause.clone(), began, last_failure, failed_tasks, has_hung }
        };
        Backoff {
            round: self.round.map(round),
            pause: self.pause_end.map(|end| Pause { kind, until: Some(end), cause }),
            breaker_pause: self.breaker_backoff.map(|(length, _)| length),
            breaker_probes: self.breaker_backoff.map_or(0, |(_, probes)| probes),
            throttle_pause: self.throttle_backoff.map(|(length, _)| length),
            throttle_probes: self.throttle_backoff.map_or(0, |(_, probes)| probes),
            handler_pause: None,
        }
    }

    fn pacing(&self) -> Pacing {
        let rate = |parts: u64| (parts > 0).then(|| from_parts(parts));
        let [has_long_window, last_burst, wait, _, _, batch_size] = self.pace_details;
        let probe_down =
            |[length, back_to, calls, rejections]: [f64; 4]| ProbeDown { length, back_to, calls, rejections };
        let pace = |[per_second, ceiling, floor, throttled_at]: [u64; 4]| {
            Some(StoredPace {
                per_second: rate(per_second)?,
                ceiling: rate(ceiling),
                floor: rate(floor),
                throttled_at,
                has_long_window: has_long_window > 0,
                last_burst: last_burst as usize,
                wait,
                batch_size: (batch_size > 0).then_some(batch_size as usize),
                dip: self.probe_down.map(|parts| probe_down(parts.map(from_parts))),
                cruise: self.cruise.map(|calls| calls as f64),
                cycle: self.cycle.map(|(began, last_success, calls)| Cycle { began, last_success, calls }),
            })
        };
        let background = |[calls, rejections, excess]: [f64; 3]| Background { calls, rejections, excess };
        Pacing {
            pace: self.pace.and_then(pace).map(Into::into),
            background: self.background.map(|parts| background(parts.map(from_parts))),
            window: self.window.filter(|window| window.calls > 0),
            // Not worth its room in each of many groups.
            before_retries: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lease::{Cap, Pace, Phase, WindowCause};

    #[test]
    fn a_groups_state_comes_out_of_the_item_as_it_went_in() {
        let mut throttled = ScopeState::default();
        throttled.backoff.begin(PauseKind::Api, "the API has throttled it".to_owned(), 2, 900);
        throttled.backoff.record_failed_probe(PauseKind::Api, "the API has throttled it".to_owned(), 1, 2_000);
        let cause = WindowCause::Cap(Cap { calls: 4, rejected_after: 30, failed_tries: 2 });
        throttled.pacing.window = Some(Window { calls: 4, hold: 16, cause, rejected_at: 900 });
        throttled.pacing.background = Some(Background { calls: 80.0, rejections: 3.0, excess: 0.25 });
        let phases = [
            Phase::SlowStart { from: 2.0 },
            Phase::Cruise { calls_left: 7.0 },
            Phase::ProbeUp { from: 2.25 },
            Phase::ProbeDown(ProbeDown { length: 60.0, back_to: 2.75, calls: 4.0, rejections: 0.5 }),
        ];
        let in_each_phase = phases.map(|phase| {
            let mut state = throttled.clone();
            state.pacing.pace = Some(Pace {
                per_second: 2.5,
                phase,
                throttled_at: 900,
                wait: 30_000,
                has_long_window: true,
                cycle: Some(Cycle { began: 100, last_success: 800, calls: 12 }),
                last_burst: 60,
                batch_size: Some(7),
            });
            state
        });

        let mut broken = ScopeState::default();
        broken.backoff.begin(PauseKind::Breaker, "its circuit breaker is open after BadKey".to_owned(), 2, 900);
        broken.breaker.open_error = Some("BadKey".to_owned());
        broken.breaker.ignore_through = CallSeq::new(800, 3);

        let mut ordered = ScopeState::default();
        ordered.resume(700);
        ordered.operator.pause = Some(Pause::by_operator(None));
        let limits = Limits { tasks_per_second: Some(0.25), ..Limits::default() };
        ordered.operator.overrides.set(limits, Some(5_000), 0);

        for state in in_each_phase.into_iter().chain([broken, ordered]) {
            let failing = Some(Failing { since: CallSeq::new(500, 0), latest: CallSeq::new(800, 0) });
            let group = StoredGroup { name: "tenant".into(), kept_until: 9_000, failing, state };
            let stored = serde_json::to_string(&pack(&group)).unwrap();
            assert_eq!(unpack(serde_json::from_str(&stored).unwrap()), group);
        }
    }
}
