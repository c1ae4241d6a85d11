//! The error names that the worker gives to failures. State machines match on these, so they never change.

pub(crate) use crate::model::states::REQUEUED;

pub(crate) const INVALID_INPUT: &str = "Worker.InvalidInput";
pub(crate) const TASK_FAILED: &str = "Worker.TaskFailed";
pub(crate) const PANICKED: &str = "Worker.Panicked";
pub(crate) const OUTPUT_TOO_LARGE: &str = "Worker.OutputTooLarge";
pub(crate) const INVALID_OUTPUT: &str = "Worker.InvalidOutput";
pub(crate) const DEADLINE_EXCEEDED: &str = "Worker.DeadlineExceeded";
pub(crate) const SHUTDOWN: &str = "Worker.Shutdown";
pub(crate) const RETRYABLE: &str = "Worker.Retryable";
pub(crate) const JOB_FAILED: &str = "Job.Failed";
pub(crate) const JOB_TIMED_OUT: &str = "Job.TimedOut";
pub(crate) const JOB_ABORTED: &str = "Job.Aborted";

/// The `Retry` rule that brings a requeued task back.
#[cfg(feature = "stand-in")]
pub(crate) fn requeue_rule() -> serde_json::Value {
    serde_json::json!({
        "ErrorEquals": [REQUEUED],
        "IntervalSeconds": 10,
        "BackoffRate": 2,
        "MaxDelaySeconds": 600,
        "JitterStrategy": "FULL",
        "MaxAttempts": 2500,
    })
}
