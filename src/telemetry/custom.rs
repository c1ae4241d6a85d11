//! A handler's own metrics.

use tracing::warn;

/// The members of a line of metrics that are the worker's.
const RESERVED: [&str; 12] = [
    "_aws",
    "level",
    "timestamp",
    "Activity",
    "Succeeded",
    "Failed",
    "Revoked",
    "Unreported",
    "Deferred",
    "Releases",
    "Paused",
    "TaskDuration",
];

/// The unit of a [metric](crate::Context::metric).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the names are CloudWatch's own")]
pub enum Unit {
    Count,
    Bytes,
    Milliseconds,
    Seconds,
    Percent,
    None,
}

pub(crate) struct CustomMetric {
    pub(crate) name: String,
    pub(crate) value: f64,
    pub(super) unit: Unit,
}

impl CustomMetric {
    /// One bad metric would make CloudWatch drop the whole line, with the worker's own.
    pub(crate) fn new(name: String, value: f64, unit: Unit) -> Option<Self> {
        let is_name = (1..=255).contains(&name.trim().len())
            && name.len() <= 255
            && name.bytes().all(|b| b == b' ' || b.is_ascii_graphic());
        if !is_name || RESERVED.contains(&name.as_str()) || !value.is_finite() {
            warn!(
                metric = name,
                "a metric was dropped. Give it a finite value, and a name of 1 to 255 ASCII characters that the \
                 worker doesn't use itself"
            );
            return None;
        }
        Some(Self { name, value, unit })
    }
}
