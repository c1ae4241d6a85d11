//! The handlers that the worker brings along.

pub(crate) mod batch;
#[cfg(all(feature = "commands", unix))]
mod command;
#[cfg(feature = "cli")]
pub(crate) mod echo;
#[cfg(feature = "functions")]
mod function;
#[cfg(any(feature = "functions", all(feature = "runtimes", unix)))]
mod lambda;
pub(crate) mod layers;
pub(crate) mod payload;
#[cfg(all(feature = "commands", unix))]
pub(crate) mod process;
#[cfg(all(feature = "runtimes", unix))]
mod runtime;

use std::sync::Arc;

use crate::config::{ActivitySpec, Program, names};
use crate::handler::Handler;

/// The handler that a setting names. The error says what is wrong with the setting, and the fix.
#[allow(unused_variables, reason = "without the features")]
pub(crate) fn from_setting(program: &Program, spec: &ActivitySpec) -> Result<Arc<dyn Handler>, String> {
    match program.variable {
        #[cfg(all(feature = "commands", unix))]
        names::COMMAND => command::handler(&program.value, spec),
        #[cfg(feature = "functions")]
        names::FUNCTION => function::handler(&program.value, spec),
        #[cfg(all(feature = "runtimes", unix))]
        names::RUNTIME => runtime::handler(&program.value, spec),
        variable if variable == names::FUNCTION || cfg!(unix) => {
            Err(format!("turn on the crate's `{}s` feature", names::key(variable)))
        }
        _ => Err("this needs Linux or macOS; on Windows, use WSL".to_owned()),
    }
}
