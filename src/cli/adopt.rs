//! `adopt`: prints a definition in which a state that calls a function uses the activity. It writes no file.

use std::path::PathBuf;

use super::check::MAX_MIB;
use super::{CliResult, files, one_line, print, print_error};
use crate::adopt::{Wanted, adopt};
use crate::model::{Arn, Resource};

#[derive(clap::Args)]
pub(super) struct Options {
    /// A definition in JSON or YAML, or a template that holds one (- for standard input)
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// The Task that calls the function
    #[arg(long, value_name = "NAME")]
    state: String,
    /// The activity's ARN, or a placeholder for it
    #[arg(long, value_name = "ARN", default_value = "${ActivityArn}", value_parser = activity)]
    activity: String,
    /// Also retry any other error twice, so that an outage or a bad release makes the queue wait. A handler that
    /// fails then runs more often than before
    #[arg(long)]
    retry_any_error: bool,
    /// Let the state share the activity with states that use it already, since they all call one function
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
