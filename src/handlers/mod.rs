//! The handlers that the worker brings along.

#[cfg(all(feature = "commands", unix))]
pub(crate) mod command;
#[cfg(feature = "cli")]
pub(crate) mod echo;
