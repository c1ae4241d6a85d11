//! Where a command's settings come from: the environment or a deployed worker. The program's code overrides both.

use super::deployed;
use super::error::CliResult;
use super::progress::Progress;
use super::worker_function::Function;
use crate::config::{ActivitySpec, Config, Echo};
use crate::worker::{Builder, settings_machine};

#[derive(Default, clap::Args)]
#[group(multiple = false)]
pub(super) struct Source {
    /// Read the settings from this deployed worker (its Lambda function's name or ARN) instead of the environment
    #[arg(long, value_name = "FUNCTION")]
    worker: Option<String>,
    /// Read the settings from every worker in this CloudFormation stack and in its nested stacks
    #[arg(long, value_name = "NAME")]
    stack: Option<String>,
}

impl Source {
    #[cfg(all(test, feature = "cli"))]
    pub(super) fn of_worker(function: &str) -> Self {
        Self { worker: Some(function.to_owned()), stack: None }
    }

    /// What to add to a suggested command, so that it acts on the same workers. It is empty or begins with a space.
    pub(super) fn as_option(&self) -> String {
        let given = [("--worker", &self.worker), ("--stack", &self.stack)].into_iter();
        let words = given.filter_map(|(option, value)| shlex::try_join([option, value.as_ref()?.trim()]).ok());
        words.map(|words| format!(" {words}")).collect()
    }

    /// For each worker, of which there is at least one: the builder with the variables that are in force, and the deployed
    /// function that they came from, if any.
    pub(super) async fn read(&self, builder: Builder) -> CliResult<Vec<(Builder, Option<Function>)>> {
        let _progress = Progress::waiting("Reading the worker's settings");
        let found = match (&self.worker, &self.stack) {
            (Some(function), _) => vec![Some(deployed::worker(function.trim()).await?)],
            (_, Some(stack)) => deployed::workers_in(stack.trim()).await?.into_iter().map(Some).collect(),
            _ => vec![None],
        };
        let mut workers = Vec::new();
        for (function, variables) in found.into_iter().map(Option::unzip) {
            let mut builder = builder.clone();
            builder.variables = variables.unwrap_or(builder.variables);
            builder.variables = settings_machine::load(builder.settings(), None).await?;
            builder.has_lambdas_limits = function.is_some();
            workers.push((builder, function));
        }
        Ok(workers)
    }
}

/// Whether the activity's handler is in another Rust program than this one, whose code may override any variable.
pub(super) fn is_in_other_code(builder: &Builder, config: &Config, spec: &ActivitySpec) -> bool {
    spec.program.is_none() && builder.rust_handler_of(spec).is_none() && config.echo == Echo::Off
}

pub(super) const OTHER_CODE: &str = "the handler is in a Rust program, and this command can't see any settings that \
                                     its code sets. To include them, run the same command with that program";
