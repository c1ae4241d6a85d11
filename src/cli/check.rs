//! `check`: checks state machines for settings that could lose a task. It never polls.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Value, json};

use super::check_settings::AssumedSettings;
use super::error::CliResult;
use super::output::{one_line, print, print_error};
use super::progress::Progress;
use super::{files, search};
use crate::check::finding::{Finding, Severity};
use crate::check::rules::Rules;
use crate::check::tasks::Kind;
use crate::check::{Reader, machines, tasks};
use crate::config::{self, Config, Contract, Contracts};
use crate::model::Arn;
use crate::service::Sdk;
use crate::service::aws::Aws;
use crate::worker::Builder;

/// Step Functions accepts definitions of up to 1 MiB. The rest allows for a file's indentation.
pub(super) const MAX_MIB: u64 = 4;

#[derive(clap::Args)]
pub(super) struct Options {
    /// What to check: state machine definitions, templates, the CDK's output folder, serverless.yml, Terraform's JSON
    /// output, or state machine ARNs (- for standard input). If you give none of these and pass --worker or --stack,
    /// it checks every state machine in the region that uses the worker's activities
    #[arg(value_name = "FILE_OR_ARN", required_unless_present_any = ["worker", "stack"])]
    machines: Vec<String>,
    /// The name of a state whose handler defers its task, to be answered later (may be repeated)
    #[arg(long, value_name = "STATE")]
    deferred: Vec<String>,
    /// The value of a ${NAME} placeholder, a parameter or a reference in a file (may be repeated)
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// Print the findings as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: super::source::Source,
}

#[derive(Serialize)]
struct Report {
    source: String,
    /// What the file calls the machine, if the file can hold several.
    name: Option<String>,
    /// Where the worker's settings came from.
    settings: String,
    activity_tasks: Vec<String>,
    findings: Vec<Finding>,
    /// What its states say about each activity that they name.
    #[serde(skip)]
    contracts: Contracts,
}

pub(super) async fn run(builder: Builder, options: Options) -> CliResult {
    crate::telemetry::init_logging();
    let workers = options.source.read(builder).await?;
    let given = AssumedSettings::given(&workers).await?;
    let (builder, worker) = &workers[0];
    let read_text = |path: &std::path::Path| files::text(path, MAX_MIB).map_err(|error| error.to_string());
    let (reader, mut reports) = (Reader::new(&read_text, &options.set), Vec::new());
    let job_machines = if worker.is_some() { job_machines(&given.config, &reader).await } else { BTreeMap::new() };
    let check = |source: &str, machine: &machines::Machine, assumed: &AssumedSettings| {
        let AssumedSettings { config, workers, defaults, knows_arns, origin, .. } = assumed;
        let (deferred, job_machines) = (&options.deferred, &job_machines);
        report(
            source,
            machine,
            &Rules { config, workers, defaults, knows_arns: *knows_arns, deferred, job_machines },
            origin,
        )
    };
    if options.machines.is_empty() {
        reports = check_account(&given, |user| check(user.arn.as_str(), &user.machine, &given)).await?;
    }
    let progress = Progress::counting("Checking", options.machines.len());
    for source in &options.machines {
        let found = progress.count(machines::find(source.trim(), &reader)).await;
        let functions = reader.functions.take();
        let by_template = if given.knows_arns { None } else { AssumedSettings::by_template(builder, &functions) };
        let assumed = by_template.as_ref().unwrap_or(&given);
        let mut own = Vec::from_iter(found.iter().map(|machine| check(source, machine, assumed)));
        // In a template, a machine without an activity is ordinary as long as another has one.
        if own.iter().all(|report| report.activity_tasks.is_empty() && report.findings.is_empty()) {
            own[0].findings.push(Finding::no_activity());
        }
        own[0].findings.extend(reader.take_repeated_keys().iter().map(|place| Finding::repeated_key(place)));
        own[0].findings.extend(by_template.into_iter().flat_map(|assumed| assumed.findings));
        reports.extend(own);
    }
    drop(progress);
    add_disputes(&mut reports);
    reports[0].findings.extend(given.findings);
    reports[0].findings.extend(reader.unused_names().map(Finding::unused_value));
    let count = |severity| {
        reports.iter().flat_map(|report| &report.findings).filter(|found| found.severity == severity).count()
    };
    let (errors, warnings) = (count(Severity::Error), count(Severity::Warning));
    if options.json {
        print(json!({"errors": errors, "warnings": warnings, "machines": reports}))?;
    } else {
        for alike in reports.chunk_by(|one, next| one.settings == next.settings) {
            print(format_args!("Checked against {}.", one_line(&alike[0].settings)))?;
            alike.iter().try_for_each(show)?;
        }
    }
    if let Some(name) =
        options.deferred.iter().find(|name| reports.iter().all(|report| !report.activity_tasks.contains(name)))
    {
        return Err(format!(
            "--deferred {name:?} names no activity Task. Give the state's exact name, including upper and lower case"
        )
        .into());
    }
    if errors > 0 { Err(format!("the check found {errors} error(s)").into()) } else { Ok(()) }
}

/// Checks each state machine in the region that uses the worker's activities. If there is none, one report says so.
async fn check_account(
    assumed: &AssumedSettings,
    check: impl Fn(&search::FoundMachine) -> Report,
) -> CliResult<Vec<Report>> {
    let region = assumed.config.activities.first().ok_or_else(config::no_activity)?.arn.region();
    let found = search::find_users(&Aws::new(Sdk::load(region).await), &assumed.config).await;
    let mut reports = Vec::from_iter(found.users.iter().map(check));
    let mut findings = Vec::from_iter(found.unread.iter().map(|what| Finding::not_searched(what)));
    if reports.is_empty() && findings.is_empty() {
        findings.push(Finding::no_machine());
    }
    if !findings.is_empty() {
        let (source, settings) = ("the account".to_owned(), assumed.origin.clone());
        reports.push(Report {
            source,
            name: None,
            settings,
            activity_tasks: Vec::new(),
            findings,
            contracts: Contracts::new(),
        });
    }
    Ok(reports)
}

/// The definitions of the machines that are the worker's handlers.
async fn job_machines(config: &Config, reader: &Reader<'_>) -> BTreeMap<Arn, Value> {
    let mut definitions = BTreeMap::new();
    for arn in config.activities.iter().filter_map(|spec| spec.job_machine.as_ref()) {
        match machines::find(arn.as_str(), reader).await.remove(0).definition {
            Ok(definition) => drop(definitions.insert(arn.clone(), definition)),
            Err(why) => print_error(format_args!("warning: the timeout of {arn} is not checked: {why}")),
        }
    }
    definitions
}

fn report(source: &str, machine: &machines::Machine, rules: &Rules, settings: &str) -> Report {
    let mut contracts = Contracts::new();
    let (activity_tasks, findings) = match &machine.definition {
        Ok(definition) => {
            let tasks = tasks::find(definition);
            let is_activity =
                |resource: &str| tasks.iter().any(|task| task.kind == Kind::Activity && task.resource == resource);
            Contract::add_all(&mut contracts, definition, is_activity);
            let checked = tasks.iter().filter(|task| matches!(task.kind, Kind::Activity | Kind::Unknown));
            (checked.map(|task| task.name.to_owned()).collect(), rules.check(machine, definition, &tasks))
        }
        Err(why) if machine.is_remote_template => (Vec::new(), vec![Finding::remote_template(why)]),
        Err(why) => (Vec::new(), vec![Finding::unreadable(why)]),
    };
    Report {
        source: source.to_owned(),
        name: machine.name.clone(),
        settings: settings.to_owned(),
        activity_tasks,
        findings,
        contracts: contracts.into_iter().map(|(resource, it)| (activity_key(source, machine, resource), it)).collect(),
    }
}

/// States are compared only where they are sure to share an activity. A placeholder may stand for another in each file.
fn activity_key(source: &str, machine: &machines::Machine, resource: String) -> String {
    match (machine.is_conditional, resource.contains("${")) {
        (true, _) => format!("{source} {:?} {resource}", machine.definition),
        (false, true) => format!("{source} {resource}"),
        (false, false) => resource,
    }
}

/// Warns at the state machine that first disagrees with itself or with an earlier one about an activity.
fn add_disputes(reports: &mut [Report]) {
    let (mut all, mut reported) = (Contracts::new(), BTreeSet::new());
    for report in reports {
        for (activity, contract) in std::mem::take(&mut report.contracts) {
            contract.add_to(&mut all, &activity);
            let finding = Finding::dispute(&all[&activity]);
            report.findings.extend(finding.filter(|_| reported.insert(activity)));
        }
    }
}

fn show(report: &Report) -> CliResult {
    let verdict = if report.findings.is_empty() { ", no problem" } else { "" };
    let name = report.name.as_ref().map(|name| format!(", state machine {name:?}")).unwrap_or_default();
    print(format_args!("{}{name}: {} activity Task(s){verdict}", report.source, report.activity_tasks.len()))?;
    report.findings.iter().try_for_each(|Finding { severity, code, state, problem, fix }| {
        let severity = if *severity == Severity::Error { "error" } else { "warning" };
        // Both can quote the file, which may contain control characters.
        let [problem, fix] = [problem, fix].map(|text| one_line(text));
        let state = state.as_ref().map(|name| format!(" in {name:?}")).unwrap_or_default();
        print(format_args!("  {severity} [{code}]{state}: {problem}\n    fix: {fix}"))
    })
}

pub(super) fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}
