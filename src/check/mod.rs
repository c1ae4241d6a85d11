//! Checks state machines for settings that could lose a task.

pub(crate) mod rules;
pub(crate) mod source;
pub(crate) mod tasks;
