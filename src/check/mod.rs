//! Checks state machines for settings that could lose a task.

mod cloudformation;
mod document;
pub(crate) mod finding;
mod jobs;
pub(crate) mod machines;
pub(crate) mod rules;
mod serverless;
pub(crate) mod tasks;

pub(crate) use document::Reader;
