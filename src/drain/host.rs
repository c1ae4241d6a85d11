//! What a drain runs on, and what it runs.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::config::ActivitySpec;
use crate::handler::{Handler, LambdaInvocation};
use crate::lease::{BackPressure, Clock, Table};
use crate::model::{Lifetime, Stop};
use crate::service::{Backends, Service};
use crate::task::Hooks;
use crate::telemetry::MetricsSink;

/// What Lambda, `run` or a test supplies.
pub(crate) struct Host {
    pub(crate) service: Arc<dyn Service>,
    /// With one, only the holder of an activity's lease polls it.
    pub(crate) table: Option<Arc<dyn Table>>,
    pub(crate) clock: Clock,
    pub(crate) backends: Backends,
    pub(crate) invocation: Option<LambdaInvocation>,
    pub(crate) handler_runtime: Handle,
    /// Tells this invocation from others. It is the worker's name, unless the settings give one.
    pub(crate) id: String,
    pub(crate) lifetime: Lifetime,
    pub(crate) stop: Stop,
    pub(crate) metrics: MetricsSink,
}

/// An activity with its handler, and what is remembered of it from one drain to the next.
#[derive(Clone)]
pub(crate) struct Served {
    pub(crate) spec: Arc<ActivitySpec>,
    pub(crate) handler: Arc<dyn Handler>,
    pub(super) hooks: Hooks,
    pub(super) refused_in_a_row: Arc<AtomicU32>,
    /// Used only without a table.
    pub(super) back_pressure: Arc<Mutex<BackPressure>>,
}

impl Served {
    pub(crate) fn new(spec: ActivitySpec, handler: Arc<dyn Handler>, hooks: Hooks) -> Self {
        Self { spec: Arc::new(spec), handler, hooks, refused_in_a_row: Arc::default(), back_pressure: Arc::default() }
    }
}
