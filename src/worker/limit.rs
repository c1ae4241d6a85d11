//! A named limit, as a Rust program gives one.

use std::collections::BTreeMap;

use serde_json::Value;

/// What several activities may use of one vendor together, for [`Builder::named_limit`](crate::Builder::named_limit).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Limit(
    /// As text, so that they are checked as a setting's are. JSON would turn NaN into no limit.
    BTreeMap<&'static str, String>,
);

impl Limit {
    /// It limits nothing yet. Its activities still share the pace that throttles teach.
    pub fn new() -> Self {
        Self::default()
    }

    /// Calls at once.
    pub fn concurrency(self, calls: usize) -> Self {
        self.set("concurrency", calls)
    }

    /// Starts per second, evenly spaced.
    pub fn tasks_per_second(self, rate: f64) -> Self {
        self.set("tasks_per_second", rate)
    }

    /// What the calls may cost, such as tokens.
    pub fn units_per_minute(self, units: f64) -> Self {
        self.set("units_per_minute", units)
    }

    fn set(mut self, key: &'static str, value: impl ToString) -> Self {
        self.0.insert(key, value.to_string());
        self
    }

    pub(super) fn into_json(self) -> Value {
        Value::from_iter(self.0)
    }
}
