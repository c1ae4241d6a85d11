//! The narrow view of Step Functions that the worker needs.

pub(crate) mod aws;
mod error;
mod lean;
mod token;

use std::future::Future;
use std::pin::Pin;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use crate::arn::Arn;
pub(crate) use error::{Fault, ServiceError};
pub use token::TaskToken;

pub(crate) const MAX_PAYLOAD_BYTES: usize = 262_144;
pub(crate) const MAX_ERROR_BYTES: usize = 256;
pub(crate) const MAX_CAUSE_BYTES: usize = 32_768;
pub(crate) const MAX_WORKER_NAME_BYTES: usize = 80;
pub(crate) const MAX_TOKEN_BYTES: usize = 2_048;

/// The bound on one attempt at any call but a poll.
pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) type Call<'a, T> = Pin<Box<dyn Future<Output = Result<T, ServiceError>> + Send + 'a>>;

pub(crate) struct Task {
    pub(crate) token: TaskToken,
    pub(crate) input: String,
}

#[derive(Clone)]
pub(crate) enum Report {
    Success {
        output: String,
    },
    Failure {
        error: String,
        cause: String,
    },
    /// Needs no KMS permission, which makes it the last resort.
    BareFailure,
}

impl Report {
    pub(crate) fn action(&self) -> &'static str {
        match self {
            Self::Success { .. } => "states:SendTaskSuccess",
            Self::Failure { .. } | Self::BareFailure => "states:SendTaskFailure",
        }
    }
}

/// Each call is one attempt with no timeout: retries and time belong to the caller.
pub(crate) trait Service: Send + Sync {
    fn poll<'a>(&'a self, activity: &'a Arn, worker: &'a str) -> Call<'a, Option<Task>>;
    fn heartbeat<'a>(&'a self, region: &'a str, token: &'a TaskToken) -> Call<'a, ()>;
    fn report<'a>(&'a self, region: &'a str, token: &'a TaskToken, report: &'a Report) -> Call<'a, ()>;
    fn start_execution<'a>(&'a self, machine: &'a Arn, name: Option<&'a str>, input: &'a str) -> Call<'a, ()>;
    fn has_running_execution<'a>(&'a self, machine: &'a Arn) -> Call<'a, bool>;
}

pub(crate) async fn within<T>(limit: Duration, call: Call<'_, T>) -> Result<T, ServiceError> {
    tokio::time::timeout(limit, call)
        .await
        .unwrap_or_else(|_| Err(ServiceError::no_reply(format!("no reply within {:.1} s", limit.as_secs_f64()))))
}

/// Pauses that double from 50 ms to one second. Jitter lengthens each by up to as much again.
pub(crate) struct Backoff(ExponentialBackoff);

impl Backoff {
    const LONGEST: Duration = Duration::from_secs(1);

    pub(crate) fn new() -> Self {
        let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_millis(50));
        Self(pauses.with_max_delay(Self::LONGEST).with_jitter().without_max_times().build())
    }

    pub(crate) fn pause(&mut self) -> Duration {
        self.0.next().unwrap_or(Self::LONGEST)
    }
}

/// The longest start of `text` that fits in `bytes` and ends on a character boundary.
pub(crate) fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}
