//! The services, clock and deadline that the host supplies for visiting open jobs.

use std::sync::Arc;

use crate::lease::{Clock, Table};
use crate::model::{Lifetime, Stop};
use crate::service::{Executions, Service};
use crate::telemetry::MetricsSink;

pub(crate) struct SweepContext {
    pub(crate) service: Arc<dyn Service>,
    pub(crate) executions: Arc<dyn Executions>,
    pub(crate) table: Arc<dyn Table>,
    pub(crate) clock: Clock,
    pub(crate) lifetime: Lifetime,
    pub(crate) stop: Stop,
    pub(crate) metrics: Option<(String, MetricsSink)>,
}
