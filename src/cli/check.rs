//! `check`: checks state machines for settings that could lose a task. It never polls.

use serde::Serialize;
use serde_json::json;

use super::{CliResult, files, print};
use crate::check::rules::{Finding, Rules, Severity};
use crate::check::{source, tasks};
use crate::config::{self, Config};

/// Step Functions takes 1 MiB, and a file may be indented more generously.
const MAX_MIB: u64 = 4;

#[derive(clap::Args)]
pub(super) struct Options {
    /// Definition files (JSON or YAML, - for standard input), or state machines' ARNs
    #[arg(value_name = "FILE_OR_ARN", required = true)]
    machines: Vec<String>,
    /// A state whose handler defers its task (may be repeated)
    #[arg(long, value_name = "STATE")]
    deferred: Vec<String>,
    /// The value of a ${NAME} in a file (may be repeated)
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// Print the findings as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: super::fleet::Source,
}

#[derive(Serialize)]
struct Report<'a> {
    source: &'a str,
    activity_tasks: Vec<String>,
    findings: Vec<Finding>,
}

pub(super) async fn run(options: Options) -> CliResult {
    crate::telemetry::init_logging();
    let settings = options.source.settings().await?;
    let config = read(&settings)?;
    let defaults = config::default_activity(&settings);
    let rules = Rules { config: &config, defaults: &defaults, deferred: &options.deferred };
    let mut reports = Vec::new();
    for source in &options.machines {
        reports.push(match source::load(source.trim(), |path| files::text(path, MAX_MIB), &options.set).await {
            Ok(machine) => {
                let tasks = tasks::find(&machine.definition);
                let activity_tasks = tasks.iter().map(|task| task.name.to_owned()).collect();
                Report { source, findings: rules.check(&machine, &tasks), activity_tasks }
            }
            Err(error) => Report { source, findings: vec![Finding::unreadable(&*error)], activity_tasks: Vec::new() },
        });
    }
    let count = |severity| {
        reports.iter().flat_map(|report| &report.findings).filter(|found| found.severity == severity).count()
    };
    let (errors, warnings) = (count(Severity::Error), count(Severity::Warning));
    if options.json {
        print(json!({"errors": errors, "warnings": warnings, "machines": reports}))?;
    } else {
        reports.iter().try_for_each(show)?;
    }
    if let Some(name) =
        options.deferred.iter().find(|name| reports.iter().all(|report| !report.activity_tasks.contains(name)))
    {
        return Err(
            format!("--deferred {name:?} names no activity Task. Give a state's name, in its letter case").into()
        );
    }
    if errors > 0 { Err(format!("the check found {errors} error(s)").into()) } else { Ok(()) }
}

/// A definition can be checked before its activity exists, so here the ARN is optional.
fn read(settings: &config::Settings) -> CliResult<Config> {
    let (config, problems) = Config::read(settings, &[]);
    config::refuse(&problems)?;
    config.warnings.iter().for_each(|warning| super::print_error(format_args!("warning: {warning}")));
    Ok(config)
}

fn show(report: &Report) -> CliResult {
    let verdict = if report.findings.is_empty() { ", no problem" } else { "" };
    print(format_args!("{}: {} activity Task(s){verdict}", report.source, report.activity_tasks.len()))?;
    report.findings.iter().try_for_each(|Finding { severity, code, state, problem, fix }| {
        let severity = if *severity == Severity::Error { "error" } else { "warning" };
        let state = state.as_ref().map(|name| format!(" in {name:?}")).unwrap_or_default();
        print(format_args!("  {severity} [{code}]{state}: {problem}\n    fix: {fix}"))
    })
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}
