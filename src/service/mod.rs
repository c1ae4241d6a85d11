//! The narrow view of Step Functions that the worker needs.

pub(crate) mod aws;
mod backends;
#[cfg(feature = "main")]
pub(crate) mod backlog;
mod calls;
#[cfg(feature = "main")]
pub(crate) mod ending;
mod error;
mod executions;
#[cfg(feature = "functions")]
pub(crate) mod functions;
#[cfg(feature = "main")]
mod histories;
#[cfg(feature = "functions")]
mod invoke_client;
#[cfg(feature = "cli")]
mod lean;
#[cfg(feature = "main")]
pub(crate) mod machines;
#[cfg(feature = "main")]
mod nesting;
mod outage;
#[cfg(feature = "main")]
mod quota;
#[cfg(feature = "main")]
pub(crate) mod redrive;
mod retry;
#[cfg(feature = "s3")]
mod s3;
#[cfg(feature = "main")]
mod sample;
#[cfg(all(test, feature = "main"))]
mod sample_histories;
mod sdk;
#[cfg(feature = "stacks")]
pub(crate) mod stacks;
#[cfg(feature = "main")]
pub(crate) mod task_history;

use std::future::Future;
use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;

use crate::model::{Arn, TaskToken};
pub(crate) use backends::Backends;
pub(crate) use calls::{CallFailed, Calls};
pub(crate) use error::{ServiceError, ServiceFault};
#[cfg(feature = "stand-in")]
pub(crate) use executions::RunningPage;
pub(crate) use executions::{Executions, MachineDescription, Progress, Revision, Running};
pub(crate) use outage::Outage;
#[cfg(feature = "main")]
pub(crate) use quota::Quota;
pub(crate) use retry::{GaveUp, retry, within};
#[cfg(feature = "main")]
pub(crate) use retry::{Read, retry_briefly};
pub(crate) use sdk::{Clients, Sdk};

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

#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "s3"), allow(dead_code))]
pub(crate) struct Object<'a> {
    pub(crate) region: &'a str,
    pub(crate) bucket: &'a str,
    pub(crate) key: &'a str,
}

pub(crate) struct ObjectInfo {
    pub(crate) bytes: usize,
    /// It holds a bare string, as middy-store writes one, and no JSON.
    pub(crate) is_text: bool,
}

/// The narrow view of S3 that large payloads need. Each call is one attempt with no timeout.
pub(crate) trait Store: Send + Sync {
    fn head<'a>(&'a self, object: Object<'a>) -> Call<'a, ObjectInfo>;
    fn get<'a>(&'a self, object: Object<'a>, max_bytes: usize) -> Call<'a, Vec<u8>>;
    fn put<'a>(&'a self, object: Object<'a>, json: Bytes) -> Call<'a, ()>;
}
