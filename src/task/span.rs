//! The span that names a task in every line about it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tracing::field::Empty;
use tracing::{Span, error_span};

use super::hooks::Hooks;
use crate::config::ActivitySpec;
use crate::model::{TraceContext, cut, json_at, scalar_text};
use crate::service::Task;

/// Room for an execution's ARN with something after it.
const MAX_KEY_BYTES: usize = 512;

/// At ERROR the span is on at every log level.
pub(super) fn new(
    spec: &ActivitySpec,
    task: &Task,
    group: Option<&str>,
    hooks: &Hooks,
) -> (Span, Option<TraceContext>) {
    // An object or a list would be payload, which stays out of logs.
    let at = |pointer: &Option<String>| scalar_text(json_at(&task.input, pointer.as_ref()?)?);
    let key = at(&spec.log_key).map(|text| cut(&text, MAX_KEY_BYTES).to_owned());
    let trace = at(&spec.trace_key).as_deref().and_then(TraceContext::parse);
    let trace_id = trace.map(|trace| trace.trace_id());
    let span =
        error_span!("task", activity = spec.name, task = task.token.task_id(), key, group, trace_id, fields = Empty);
    if let Some((hook, trace)) = hooks.on_trace.as_ref().zip(trace) {
        // This is the I/O thread, which every running task depends on. Rust has printed the panic.
        let _ = catch_unwind(AssertUnwindSafe(|| hook(&span, trace)));
    }
    (span, trace)
}
