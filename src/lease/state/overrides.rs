//! What an operator has set with `limit`, in place of the deployed values.

use serde::{Deserialize, Serialize};

use crate::config::Limits;
use crate::lease::clock::Millis;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Overrides {
    limit_override: Option<Values>,
    override_ends: Option<OwnEnds>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
struct Values {
    #[serde(flatten)]
    limits: Limits,
    /// When the last of them ends. Without it, one lasts until it is reset.
    until: Option<Millis>,
}

/// An attribute of its own, since a worker that doesn't know it would drop it from inside another.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
struct OwnEnds {
    /// They count only for these values.
    of: Values,
    ends: Ends,
}

/// In the order of `Limits::by_key`.
type Ends = [Option<Millis>; 3];

impl Overrides {
    /// The values that have not ended.
    pub(crate) fn at(&self, now: Millis) -> Limits {
        let Some(Values { limits, .. }) = self.limit_override else { return Limits::default() };
        let [concurrency, rate, units] = self.ends().map(|end| end.is_none_or(|end| end > now));
        Limits {
            concurrency: limits.concurrency.filter(|_| concurrency),
            tasks_per_second: limits.tasks_per_second.filter(|_| rate),
            units_per_minute: limits.units_per_minute.filter(|_| units),
        }
    }

    pub(crate) fn ends(&self) -> Ends {
        match (self.limit_override, self.override_ends) {
            (Some(values), Some(own)) if own.of == values => own.ends,
            (values, _) => [values.and_then(|values| values.until); 3],
        }
    }

    /// A value that is in force, and that `wanted` doesn't name, stays with its end.
    pub(crate) fn set(&mut self, wanted: Limits, until: Option<Millis>, now: Millis) {
        let mut ends = self.ends();
        for (end, (_, value)) in ends.iter_mut().zip(wanted.by_key()) {
            if value.is_some() {
                *end = until;
            }
        }
        let limits = wanted.or(self.at(now));
        let values = Values { limits, until: last_end(limits, ends) };
        *self = Self { limit_override: Some(values), override_ends: Some(OwnEnds { of: values, ends }) };
    }

    /// When the last value that is in force ends, if all do.
    #[cfg(feature = "main")]
    pub(crate) fn until(&self, now: Millis) -> Option<Millis> {
        last_end(self.at(now), self.ends())
    }

    /// The same, but `Millis::MAX` for a value that has no end, and nothing if no value is in force.
    pub(super) fn last_end(&self, now: Millis) -> Option<Millis> {
        let in_force = self.at(now);
        (in_force != Limits::default()).then(|| last_end(in_force, self.ends()).unwrap_or(Millis::MAX))
    }

    pub(super) fn is_possible(&self) -> bool {
        self.limit_override.is_none_or(|values| values.limits.is_within_bounds())
    }
}

fn last_end(limits: Limits, ends: Ends) -> Option<Millis> {
    let in_use = limits.by_key().into_iter().zip(ends).filter(|((_, value), _)| value.is_some());
    in_use.map(|(_, end)| end).collect::<Option<Vec<Millis>>>()?.into_iter().max()
}
