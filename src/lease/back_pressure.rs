//! Why an activity or a named limit lets less through than its settings say. This is stored data, at the top of its item.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Millis;
use crate::config::Limits;

const OPERATORS_CAUSE: &str = "an operator paused it";

/// Without a table, the process keeps it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct BackPressure {
    /// Failures in a row, while the breaker is closed.
    pub(crate) failures: u32,
    /// While the breaker is open: the length of its latest pause.
    pub(crate) breaker_pause: Option<Millis>,
    /// While it is open: the latest error's name, and the most tasks in its next round of probes.
    pub(crate) breaker_error: Option<String>,
    pub(crate) probes: usize,
    /// Set by the breaker, by the vendor's throttles, or by a handler that can't be called.
    pub(crate) pause: Option<Pause>,
    pub(crate) operator_pause: Option<Pause>,
    pub(crate) pace: Option<Pace>,
    /// From a throttle until the vendor takes a call again, which is often in another invocation.
    pub(crate) burst: Option<Burst>,
    /// While the vendor throttles every call: the length of the latest wait.
    pub(crate) throttle_wait: Option<Millis>,
    /// While the handler can't be called: the length of the latest wait.
    pub(crate) handler_wait: Option<Millis>,
    pub(crate) limit_override: Option<LimitOverride>,
    pub(crate) units: UnitsAccount,
    /// Of an activity: what one of its tasks costs.
    pub(crate) mean_units: Option<Mean>,
    /// Of a named limit: how far each activity is ahead of its share, by name.
    pub(crate) leads: BTreeMap<String, f64>,
}

/// What an operator has set with `limit`, in place of the deployed values.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct LimitOverride {
    #[serde(flatten)]
    pub(crate) limits: Limits,
    /// Without one, it lasts until it is reset.
    pub(crate) until: Option<Millis>,
}

/// The debt is the difference. Both are totals, so that the charges of two workers can be added up.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct UnitsAccount {
    pub(crate) spent: f64,
    /// What the limit has allowed of that, up to `as_of`.
    pub(crate) paid: f64,
    pub(crate) as_of: Millis,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Mean {
    pub(crate) units: f64,
    /// How many tasks it stands for, up to a bound.
    pub(crate) tasks: u32,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Pause {
    /// Without one, it lasts until `resume`.
    pub(crate) until: Option<Millis>,
    pub(crate) cause: String,
}

/// What the worker has learned from the vendor's throttles.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Pace {
    pub(crate) per_second: f64,
    /// The pace at which it was last throttled, if it was calling at that pace.
    pub(crate) ceiling: Option<f64>,
    /// The vendor has been seen to count in windows of many seconds.
    pub(crate) has_long_window: bool,
    pub(crate) throttled_at: Millis,
}

/// The calls that the vendor took in a row, up to a throttle.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Burst {
    pub(crate) began: Millis,
    pub(crate) ended: Millis,
    pub(crate) calls: usize,
}

impl Pause {
    #[cfg(feature = "stand-in")]
    pub(crate) fn by_operator(until: Option<Millis>) -> Self {
        Self { until, cause: OPERATORS_CAUSE.to_owned() }
    }

    pub(crate) fn is_operators(&self) -> bool {
        self.cause == OPERATORS_CAUSE
    }

    pub(crate) fn end(&self) -> Millis {
        self.until.unwrap_or(Millis::MAX)
    }

    /// Release f683321 keeps no other field of a pause, so only its cause tells.
    pub(crate) fn is_breakers(&self) -> bool {
        self.cause.starts_with("the breaker's probe") || self.cause.contains("in a row opened the breaker")
    }
}

impl BackPressure {
    /// The pause in force that ends last.
    pub(crate) fn pause_at(&self, now: Millis) -> Option<&Pause> {
        self.pause.iter().chain(&self.operator_pause).filter(|pause| pause.end() > now).max_by_key(|pause| pause.end())
    }

    pub(crate) fn override_at(&self, now: Millis) -> Option<LimitOverride> {
        self.limit_override.filter(|it| it.until.is_none_or(|until| until > now))
    }

    /// Ends every pause, and forgets what failures and throttles have taught. The limits and their accounts stay.
    #[cfg(feature = "stand-in")]
    pub(crate) fn resume(&mut self) {
        let Self { limit_override, units, mean_units, leads, .. } = std::mem::take(self);
        *self = Self { limit_override, units, mean_units, leads, ..Self::default() };
    }

    pub(crate) fn extend_pause(&mut self, pause: Pause) {
        if self.pause.as_ref().is_none_or(|old| old.end() < pause.end()) {
            self.pause = Some(pause);
        }
    }

    /// Ends the breaker's own pause too.
    pub(crate) fn close_breaker(&mut self) {
        self.failures = 0;
        self.breaker_pause = None;
        self.breaker_error = None;
        self.probes = 0;
        self.pause.take_if(|pause| pause.is_breakers());
    }

    /// Whether the two differ only in what changes with every task, and so can wait for the next write.
    pub(super) fn is_nearly(&self, other: &Self) -> bool {
        let last_throttle = |state: &Self| state.pace.as_ref().map(|pace| pace.throttled_at);
        let rest = Self {
            failures: other.failures,
            pace: other.pace.clone(),
            burst: other.burst.clone(),
            units: other.units,
            mean_units: other.mean_units,
            leads: other.leads.clone(),
            ..self.clone()
        };
        last_throttle(self) == last_throttle(other) && rest == *other
    }

    /// Takes over what others have changed since `base`, and keeps what this worker has.
    pub(super) fn merge(&mut self, base: &Self, theirs: &Self) {
        follow(&mut self.failures, &base.failures, &theirs.failures);
        follow(&mut self.breaker_pause, &base.breaker_pause, &theirs.breaker_pause);
        follow(&mut self.breaker_error, &base.breaker_error, &theirs.breaker_error);
        follow(&mut self.probes, &base.probes, &theirs.probes);
        follow(&mut self.burst, &base.burst, &theirs.burst);
        follow(&mut self.throttle_wait, &base.throttle_wait, &theirs.throttle_wait);
        follow(&mut self.handler_wait, &base.handler_wait, &theirs.handler_wait);
        follow(&mut self.mean_units, &base.mean_units, &theirs.mean_units);
        follow(&mut self.leads, &base.leads, &theirs.leads);
        self.operator_pause.clone_from(&theirs.operator_pause);
        self.limit_override = theirs.limit_override;
        self.units.merge(base.units, theirs.units);

        follow(&mut self.pause, &base.pause, &theirs.pause);
        if let Some(pause) = &theirs.pause
            && theirs.pause != base.pause
        {
            self.extend_pause(pause.clone());
        }
        self.merge_pace(base, theirs);
    }

    /// The pace changes with every success, so it goes by who has met the later throttle.
    fn merge_pace(&mut self, base: &Self, theirs: &Self) {
        let [own, known, their] = [&*self, base, theirs].map(|state| Some(state.pace.as_ref()?.throttled_at));
        let was_forgotten = their.is_none() && own == known;
        if was_forgotten || (their != known && their > own) {
            self.pace.clone_from(&theirs.pace);
        }
    }
}

impl UnitsAccount {
    /// After a write whose reply was lost, this counts its charges twice, which errs on the vendor's side.
    fn merge(&mut self, base: Self, theirs: Self) {
        if theirs == base {
            return;
        }
        self.spent += theirs.spent - base.spent;
        self.paid = self.paid.max(theirs.paid);
        self.as_of = self.as_of.max(theirs.as_of);
    }
}

/// Takes their value, unless this worker has changed its own.
fn follow<T: Clone + PartialEq>(own: &mut T, base: &T, theirs: &T) {
    if own == base {
        own.clone_from(theirs);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_merge_keeps_both_sides_changes_and_the_later_pause() {
        let pause = |until| Some(Pause { until: Some(until), cause: String::new() });
        let base = BackPressure { failures: 1, pause: pause(5), ..BackPressure::default() };
        let theirs = BackPressure { breaker_pause: Some(5), pause: pause(9), operator_pause: pause(1), ..base.clone() };
        let mut mine = BackPressure { failures: 2, pause: pause(7), ..base.clone() };
        mine.merge(&base, &theirs);
        assert_eq!(mine, BackPressure { failures: 2, ..theirs });

        let mut resumed = base.clone();
        resumed.merge(&base, &BackPressure::default());
        assert_eq!(resumed, BackPressure::default());
    }

    #[test]
    fn a_pace_that_has_grown_gives_way_only_to_a_later_throttle_and_to_resume() {
        let paced = |per_second, throttled_at| BackPressure {
            pace: Some(Pace { per_second, ceiling: None, has_long_window: false, throttled_at }),
            ..BackPressure::default()
        };
        for (theirs, expected) in [
            (paced(4.1, 1), paced(5.0, 1)),
            (paced(3.0, 2), paced(3.0, 2)),
            (BackPressure::default(), BackPressure::default()),
        ] {
            let mut mine = paced(5.0, 1);
            mine.merge(&paced(4.0, 1), &theirs);
            assert_eq!(mine, expected);
        }
    }
}
