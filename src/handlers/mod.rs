//! The handlers that the worker brings along.

#[cfg(all(feature = "commands", unix))]
mod command;
#[cfg(feature = "cli")]
pub(crate) mod echo;

use std::sync::Arc;

use crate::config::Program;
use crate::config::names::COMMAND;
use crate::handler::Handler;

/// The handler that a setting names. The error says what is wrong with the setting, and the fix.
pub(crate) fn from_setting(program: &Program) -> Result<Arc<dyn Handler>, String> {
    match program.variable {
        #[cfg(all(feature = "commands", unix))]
        COMMAND => command::handler(&program.value),
        #[cfg(not(all(feature = "commands", unix)))]
        COMMAND => Err("turn on the crate's `commands` feature, which needs Linux or macOS".to_owned()),
        other => unreachable!("{other} names no handler"),
    }
}
