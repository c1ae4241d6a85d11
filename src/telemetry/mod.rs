//! Logs and metrics.

mod custom;
mod environment;
mod json;
mod logs;
mod metrics;
mod output;

pub(crate) use custom::CustomMetric;
pub use custom::Unit;
pub(crate) use environment::inside_lambda;
#[cfg(all(test, feature = "cli"))]
pub(crate) use json::json_layer;
#[cfg(feature = "commands")]
pub(crate) use logs::COMMAND_TARGET;
pub(crate) use logs::SIGNALS_TARGET;
pub use logs::init_logging;
#[cfg(feature = "main")]
pub(crate) use logs::init_quiet_logging;
#[cfg(feature = "runtimes")]
pub(crate) use logs::is_read_by_people;
#[cfg(feature = "runtimes")]
pub(crate) use metrics::write_metrics;
pub(crate) use metrics::{Metrics, MetricsSink};
pub(crate) use output::{NonBlockingLogs, flush_logs, write_line};
