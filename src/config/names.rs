//! The settings' variables.

pub(crate) const ACTIVITIES: &str = "WORKER_ACTIVITIES";
pub(crate) const ACTIVITY_ARN: &str = "WORKER_ACTIVITY_ARN";
pub(crate) const BATCH_SECONDS: &str = "WORKER_BATCH_SECONDS";
pub(crate) const BATCH_SIZE: &str = "WORKER_BATCH_SIZE";
pub(crate) const BREAKER_FAILURES: &str = "WORKER_BREAKER_FAILURES";
pub(crate) const BREAKER_IGNORE: &str = "WORKER_BREAKER_IGNORE";
pub(crate) const COMMAND: &str = "WORKER_COMMAND";
pub(crate) const CONCURRENCY: &str = "WORKER_CONCURRENCY";
pub(crate) const ECHO: &str = "WORKER_ECHO";
pub(crate) const ENVIRONMENT: &str = "WORKER_ENVIRONMENT";
pub(crate) const FUNCTION: &str = "WORKER_FUNCTION";
pub(crate) const HEARTBEAT_SECONDS: &str = "WORKER_HEARTBEAT_SECONDS";
pub(crate) const LOG_KEY: &str = "WORKER_LOG_KEY";
pub(crate) const MAX_POLLERS: &str = "WORKER_MAX_POLLERS";
pub(crate) const METRICS_NAMESPACE: &str = "WORKER_METRICS_NAMESPACE";
pub(crate) const MIN_POLLERS: &str = "WORKER_MIN_POLLERS";
pub(crate) const NAME: &str = "WORKER_NAME";
pub(crate) const PASS_TOKEN: &str = "WORKER_PASS_TOKEN";
pub(crate) const PAYLOAD_BUCKET: &str = "WORKER_PAYLOAD_BUCKET";
pub(crate) const POLL_MODE: &str = "WORKER_POLL_MODE";
pub(crate) const POLL_SECONDS: &str = "WORKER_POLL_SECONDS";
pub(crate) const RELEASE_ARN: &str = "WORKER_RELEASE_ARN";
pub(crate) const RESERVE_SECONDS: &str = "WORKER_RESERVE_SECONDS";
pub(crate) const RUNTIME: &str = "WORKER_RUNTIME";
pub(crate) const TABLE: &str = "WORKER_TABLE";
pub(crate) const TASK_SECONDS: &str = "WORKER_TASK_SECONDS";
pub(crate) const TASKS_PER_SECOND: &str = "WORKER_TASKS_PER_SECOND";
pub(crate) const TRACE_KEY: &str = "WORKER_TRACE_KEY";
pub(crate) const WAKE_GATE_ARN: &str = "WORKER_WAKE_GATE_ARN";
pub(crate) const WATCH_ARNS: &str = "WORKER_WATCH_ARNS";

/// The variables that are also keys of an entry in `WORKER_ACTIVITIES`.
pub(super) const PER_ACTIVITY: &[&str] = &[
    RELEASE_ARN,
    CONCURRENCY,
    MIN_POLLERS,
    MAX_POLLERS,
    TASKS_PER_SECOND,
    TASK_SECONDS,
    HEARTBEAT_SECONDS,
    POLL_MODE,
    POLL_SECONDS,
    LOG_KEY,
    BREAKER_FAILURES,
    BREAKER_IGNORE,
    COMMAND,
    FUNCTION,
    RUNTIME,
    PASS_TOKEN,
    BATCH_SIZE,
    BATCH_SECONDS,
    PAYLOAD_BUCKET,
    TRACE_KEY,
];

/// The key that stands for a variable in an entry.
pub(crate) fn key(variable: &str) -> String {
    variable.trim_start_matches("WORKER_").to_ascii_lowercase()
}
