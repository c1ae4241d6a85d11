//! `adopt`: converts states that call functions into states that use activities, and adds the worker to a template.

use std::fs;
use std::path::{Path, PathBuf};

use super::check::{MAX_MIB, assignment};
use super::error::CliResult;
use super::output::{one_line, print, print_error};
use super::progress::Progress;
use super::{files, transaction, worker_folder};
use crate::adopt::{Adopted, WORKERS_TEMPLATE, Wanted, adopt};
use crate::model::{Arn, Resource};

/// The file is read again for each, to see that it says what it should.
const MOST_STATES: usize = 50;
const BYTE_ORDER_MARK: &str = "\u{feff}";

#[derive(clap::Args)]
pub(super) struct Options {
    /// A SAM or CloudFormation template, a state machine definition, a serverless.yml or a Terraform file (- for
    /// standard input)
    #[arg(value_name = "FILE")]
    file: PathBuf,
    /// The name of a Task state that calls a Lambda function (may be repeated)
    #[arg(long, value_name = "NAME", required = true)]
    state: Vec<String>,
    /// Change the files. Each function gets an activity of its own, and a template gets the worker. Without this, one
    /// state's converted definition is printed, and several states are only tried
    #[arg(long)]
    write: bool,
    /// The state machine that has the states, if several in the file have states of these names
    #[arg(long, value_name = "NAME")]
    machine: Option<String>,
    /// The ARN of an activity that you provide yourself, or a placeholder for it. One state that is printed gets
    /// ${ActivityArn} by default
    #[arg(long, value_name = "ARN", value_parser = activity)]
    activity: Option<String>,
    /// What a ${NAME} placeholder stands for, if the files don't say (may be repeated)
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// Also retry the handler's own errors and crashes, so that the queue waits during an outage or after a bad deploy.
    /// A handler that fails will then run more often than it did before
    #[arg(long)]
    retry_any_error: bool,
    /// Let these states share the activity with states that already use it. Pass this only if they all call the same
    /// function
    #[arg(long)]
    same_function: bool,
}

pub(super) fn run(options: &Options) -> CliResult {
    if options.write && options.file == Path::new("-") {
        return Err("--write can't change standard input. Give the file's name".into());
    }
    if options.state.len() > MOST_STATES {
        return Err(format!("give at most {MOST_STATES} states at a time, and run this again for the others").into());
    }
    let mut states: Vec<String> = Vec::new();
    for state in &options.state {
        if !states.contains(state) {
            states.push(state.clone());
        }
    }
    let wanted = Wanted {
        states: &states,
        machine: options.machine.as_deref().map(str::trim),
        activity: options.activity.as_deref(),
        values: &options.set,
        retries_any_error: options.retry_any_error,
        is_same_function: options.same_function,
        is_whole_project: options.write || states.len() > 1,
    };
    let read_file = |path: &Path| files::text(path, MAX_MIB).map_err(|error| error.to_string());
    let outcome = if options.write { ". No file was changed" } else { "" };
    let progress = Progress::waiting("Converting");
    let adopted = adopt(&options.file, &read_file, &wanted).map_err(|why| format!("{}{outcome}", one_line(&why)))?;
    drop(progress);
    if !wanted.is_whole_project {
        adopted.files.iter().try_for_each(|(_, text)| print(text.strip_suffix('\n').unwrap_or(text)))?;
        adopted.notes.iter().for_each(|(_, note)| print_error(one_line(note)));
        return Ok(());
    }
    change_project(&adopted, options.file.parent().unwrap_or(Path::new("")), options.write)
}

fn change_project(adopted: &Adopted, folder: &Path, writes: bool) -> CliResult {
    let mut changes = if adopted.has_worker { missing_from_worker_folder(folder)? } else { Vec::new() };
    let mut names = Vec::from_iter(adopted.files.iter().map(|(path, _)| one_line(&path.to_string_lossy())));
    names.extend((!changes.is_empty()).then(|| one_line(&folder.join("worker/").to_string_lossy())));
    for (path, text) in &adopted.files {
        let has_mark = fs::read(path).is_ok_and(|old| old.starts_with(BYTE_ORDER_MARK.as_bytes()));
        changes.push((path.clone(), [if has_mark { BYTE_ORDER_MARK } else { "" }, text].concat().into_bytes()));
    }
    if writes {
        transaction::write_all(&changes)?;
    }
    for (states, note) in &adopted.notes {
        print(one_line(&format!("{}: {note}", states.join(", "))))?;
    }
    match (names.join(", "), writes) {
        (names, _) if names.is_empty() => return print("\nThere is nothing to change."),
        (names, true) => print(format_args!("\nWrote {names}."))?,
        (names, false) => return print(format_args!("\nNo file was changed. With --write, this writes {names}.")),
    }
    if adopted.has_worker && !folder.join(worker_folder::ZIP).exists() {
        let commands = worker_folder::zip_commands()?;
        print(format_args!(
            "\nBefore you deploy, build the worker's function, in the template's folder:\n\n{commands}"
        ))?;
    }
    Ok(())
}

/// A file that is there already stays, since the user may have changed it.
fn missing_from_worker_folder(folder: &Path) -> CliResult<Vec<(PathBuf, Vec<u8>)>> {
    let template = folder.join(WORKERS_TEMPLATE);
    if template.exists() && !files::text(&template, MAX_MIB)?.contains("WORKER_ACTIVITIES") {
        return Err(format!(
            "{template:?} exists, and is not a worker's template that can serve several activities. Move its folder \
             away, and run this again to get today's. No file was changed"
        )
        .into());
    }
    let is_taken = fs::read_dir(folder.join("worker"))
        .is_ok_and(|mut files| files.any(|file| file.is_ok_and(|file| !file.path().ends_with(worker_folder::ZIP))));
    if is_taken && !template.exists() {
        let why = "the worker's template goes in worker/, which holds other files. Rename that folder first";
        return Err(format!("{why}. No file was changed").into());
    }
    let all = worker_folder::files()?.into_iter().map(|(name, content)| (folder.join(name), content));
    Ok(all.filter(|(path, _)| path.symlink_metadata().is_err()).collect())
}

fn activity(text: &str) -> Result<String, String> {
    let text = text.trim();
    if Arn::parse(text, Resource::Activity).is_none() && !text.contains("${") {
        return Err(format!("give {}, or a placeholder like '${{ActivityArn}}'", Resource::Activity.pattern()));
    }
    Ok(text.to_owned())
}
