//! `adopt`: prints a definition in which a state that calls a function uses the activity. It writes no file.

use std::path::PathBuf;

use super::check::MAX_MIB;
use super::error::CliResult;
use super::files;
use super::output::{one_line, print, print_error};
use crate::adopt::{Wanted, adopt};
use crate::model::{Arn, Resource};

#[derive(clap::Args)]
pub(super) struct Options {
    /// A state machine definition in JSON or YAML, or a template that contains one (- for standard input)
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// The name of the Task state that calls the Lambda function
    #[arg(long, value_name = "NAME")]
    state: String,
    /// The activity's ARN, or a placeholder for it
    #[arg(long, value_name = "ARN", default_value = "${ActivityArn}", value_parser = activity)]
    activity: String,
    /// Also retry the handler's own errors and crashes, so that the queue waits during an outage or after a bad deploy.
    /// A handler that fails will then run more often than it did before
    #[arg(long)]
    retry_any_error: bool,
    /// Let this state share the activity with states that already use it. Pass this only if they all call the same
    /// function
    #[arg(long)]
    same_function: bool,
}

pub(super) fn run(Options { file, state, activity, retry_any_error, same_function }: &Options) -> CliResult {
    let wanted = Wanted { state, activity, retries_any_error: *retry_any_error, is_same_function: *same_function };
    let adopted =
        adopt(file, &files::text(file, MAX_MIB)?, &wanted).map_err(|why| format!("{file:?}: {}", one_line(&why)))?;
    print(adopted.text.strip_suffix('\n').unwrap_or(&adopted.text))?;
    adopted.notes.iter().for_each(|note| print_error(one_line(note)));
    Ok(())
}

fn activity(text: &str) -> Result<String, String> {
    let text = text.trim();
    if Arn::parse(text, Resource::Activity).is_none() && !text.contains("${") {
        return Err(format!("give {}, or a placeholder like '${{ActivityArn}}'", Resource::Activity.pattern()));
    }
    Ok(text.to_owned())
}
