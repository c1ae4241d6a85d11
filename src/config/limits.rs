//! The three limits that an API can set: on concurrent tasks, on tasks per second and on units per minute.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::kinds::Kind;
use super::settings::{CONCURRENCY, TASKS_PER_SECOND, UNITS_PER_MINUTE};

/// A task that has waited this long to start is requeued.
pub(crate) const LONGEST_WAIT_FOR_TURN: Duration = Duration::from_secs(60);
const KEYS: &str = "concurrency, tasks_per_second and units_per_minute";

/// An override keeps this in the table, so its fields are stored data.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Limits {
    pub(crate) concurrency: Option<usize>,
    pub(crate) tasks_per_second: Option<f64>,
    pub(crate) units_per_minute: Option<f64>,
}

impl Limits {
    /// Fills in each unset limit from `other`.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            concurrency: self.concurrency.or(other.concurrency),
            tasks_per_second: self.tasks_per_second.or(other.tasks_per_second),
            units_per_minute: self.units_per_minute.or(other.units_per_minute),
        }
    }

    /// Parses and sets the limit with this key, within the bounds of its setting. The error says what to write instead.
    pub(crate) fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        let text = text.trim();
        match key {
            "concurrency" => self.concurrency = Some(CONCURRENCY.kind.parse(text)?),
            "tasks_per_second" => self.tasks_per_second = Some(TASKS_PER_SECOND.kind.parse(text)?),
            "units_per_minute" => self.units_per_minute = Some(UNITS_PER_MINUTE.kind.parse(text)?),
            _ => return Err(format!("the keys are {KEYS}")),
        }
        Ok(())
    }

    /// Whether settings could have given these.
    pub(crate) fn is_within_bounds(self) -> bool {
        let is_allowed = |key, value: f64| Self::default().set(key, &value.to_string()).is_ok();
        self.by_key().into_iter().all(|(key, value)| value.is_none_or(|value| is_allowed(key, value)))
    }

    /// Each of these beside its deployed value, as `concurrency 2 (deployed: 8)`.
    pub(crate) fn each_beside(self, deployed: Self) -> [Option<String>; 3] {
        std::array::from_fn(|index| {
            let (key, own) = self.by_key()[index];
            let deployed = deployed.by_key()[index].1.map_or("none".to_owned(), |value| value.to_string());
            Some(format!("{key} {} (deployed: {deployed})", own?))
        })
    }

    pub(crate) fn by_key(self) -> [(&'static str, Option<f64>); 3] {
        [
            ("concurrency", self.concurrency.map(|slots| slots as f64)),
            ("tasks_per_second", self.tasks_per_second),
            ("units_per_minute", self.units_per_minute),
        ]
    }
}
