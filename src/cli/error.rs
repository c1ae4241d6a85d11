//! The error type of the commands, and the message for an AWS call that failed.

use crate::service::ServiceError;

pub(super) type CliResult<T = ()> = Result<T, Box<dyn std::error::Error>>;

pub(super) fn failed((action, error): (&str, ServiceError)) -> Box<dyn std::error::Error> {
    format!("{action} failed: {error}. {}", error.advice(action).replace("the worker's role", "your role")).into()
}
