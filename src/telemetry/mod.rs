//! Logs and metrics.

mod logs;
mod metrics;

#[cfg(feature = "commands")]
pub(crate) use logs::COMMAND_TARGET;
pub use logs::init_logging;
#[cfg(feature = "cli")]
pub(crate) use logs::init_logging_at;
pub(crate) use logs::{inside_lambda, write_line};
pub(crate) use metrics::{Metrics, MetricsSink};
