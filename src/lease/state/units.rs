//! What has been spent under a limit on units, and what a task costs. `admission::units` has the rules of the limit.

use serde::{Deserialize, Serialize};

use super::merge::take_if_unchanged;
use crate::lease::clock::Millis;

/// The mean follows about this many of the latest tasks.
const TASKS_IN_MEAN: u32 = 10;
/// After this many outputs with no number and still no mean, the pointer is taken to be wrong.
const MOST_MISSING: u32 = 10;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Units {
    #[serde(rename = "units")]
    pub(crate) account: UnitsAccount,
    #[serde(rename = "mean_units")]
    mean: Option<Mean>,
    /// Counted only until there is a mean.
    #[serde(rename = "missing_units")]
    pub(crate) missing: Option<Missing>,
}

/// The debt is `spent` less `paid`. Both are totals, so that the charges of two workers can be added up.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct UnitsAccount {
    pub(crate) spent: f64,
    /// What the limit has allowed of that, up to `as_of`.
    pub(crate) paid: f64,
    pub(crate) as_of: Millis,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
struct Mean {
    units: f64,
    tasks: u32,
}

/// The outputs in which these pointers have found no number.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Missing {
    pointers: Vec<String>,
    outputs: u32,
}

impl Units {
    /// What one task costs, once that is known.
    pub(crate) fn mean(&self) -> Option<f64> {
        self.mean.map(|mean| mean.units)
    }

    pub(crate) fn add_to_mean(&mut self, units: f64) {
        self.missing = None;
        let mean = self.mean.get_or_insert(Mean { units, tasks: 0 });
        mean.tasks = mean.tasks.saturating_add(1).min(TASKS_IN_MEAN);
        mean.units += (units - mean.units) / f64::from(mean.tasks);
    }

    pub(crate) fn count_missing(&mut self, pointers: &[String]) {
        self.missing = Some(Missing { pointers: pointers.to_vec(), outputs: self.times_missing(pointers) + 1 });
    }

    /// Without a mean no task is charged anything, so the limit would limit nothing.
    pub(crate) fn are_never_found(&self, pointers: &[String]) -> bool {
        self.times_missing(pointers) >= MOST_MISSING
    }

    fn times_missing(&self, pointers: &[String]) -> u32 {
        self.missing.as_ref().filter(|it| it.pointers == pointers).map_or(0, |it| it.outputs.min(MOST_MISSING))
    }

    /// Clears the debt, and forgets what outputs have shown.
    #[cfg(feature = "stand-in")]
    pub(super) fn resumed(&self) -> Self {
        let account = UnitsAccount { paid: self.account.paid.max(self.account.spent), ..self.account };
        Self { account, ..Self::default() }
    }

    pub(super) fn merge(&mut self, base: &Self, theirs: &Self) {
        let Self { account, mean, missing } = self;
        account.merge(base.account, theirs.account);
        take_if_unchanged(mean, &base.mean, &theirs.mean);
        take_if_unchanged(missing, &base.missing, &theirs.missing);
    }
}

impl UnitsAccount {
    /// After a write whose reply was lost, this counts its charges twice, which errs on the API's side.
    fn merge(&mut self, base: Self, theirs: Self) {
        if theirs == base {
            return;
        }
        self.spent += theirs.spent - base.spent;
        // An item that was deleted begins its totals again.
        self.paid = if theirs.as_of < base.as_of { self.paid - base.paid } else { self.paid.max(theirs.paid) };
        self.as_of = self.as_of.max(theirs.as_of);
    }
}
