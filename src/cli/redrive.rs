//! `redrive`: lists the failed executions of the worker's machines by error, asks, and runs them again.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::time::Duration;

use super::error::{CliResult, failed};
use super::failures::{self, Cause, Failed, Problems};
use super::fleet::Fleet;
use super::output::{one_line, print};
use super::progress::Progress;
use super::source::Source;
use crate::model::is_same_error;
use crate::service::aws::Aws;
use crate::service::redrive::{Execution, REDRIVES};
use crate::worker::Builder;

#[derive(clap::Args)]
pub(super) struct Options {
    /// Redrive only the executions that failed with this error, even if their state blames it on the input (may be
    /// repeated)
    #[arg(long, value_name = "NAME")]
    error: Vec<String>,
    /// Redrive only the executions that failed within this time, such as 2h. Step Functions can't redrive an execution
    /// that ended more than 14 days ago
    #[arg(long, value_name = "TIME", default_value = "14d", value_parser = span)]
    since: Duration,
    /// List the executions without redriving them
    #[arg(long)]
    dry_run: bool,
    /// Don't ask for confirmation
    #[arg(long)]
    yes: bool,
    /// With --worker or --stack, don't search the account for state machines that use the worker's activities
    #[arg(long)]
    no_search: bool,
    #[command(flatten)]
    source: Source,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Redrive,
    BadInput,
    Objection(&'static str),
    NotNamed,
}

pub(super) async fn run(builder: Builder, options: &Options) -> CliResult {
    let fleets = Fleet::find(builder, &options.source).await?;
    let service = Aws::new(fleets[0].sdk.clone());
    let mut problems = Problems::new();
    let found = failures::find(&fleets, &service, options.since, options.no_search, &mut problems).await?;
    let executions = show(found, &options.error)?;
    if executions.is_empty() {
        print("There is nothing to redrive.")?;
    } else if options.dry_run {
        print(format_args!("{} execution(s) would be redriven.", executions.len()))?;
    } else if options.yes || is_agreed(executions.len())? {
        redrive(&service, &executions, &mut problems).await?;
    } else {
        return Err("nothing was redriven. Answer yes, or pass --yes".into());
    }
    let problems = Vec::from_iter(problems.iter().map(|(problem, count)| format!("{count} time(s): {problem}")));
    if problems.is_empty() {
        Ok(())
    } else {
        Err(format!("some executions were left out. {}", problems.join(". ")).into())
    }
}

/// A distributed Map's children can only be redriven together. So one child that is worth it decides for its parent.
fn judge(failed: &Failed, named: &[String]) -> Verdict {
    let is_named = |cause: &Cause| named.iter().any(|name| is_same_error(name.trim(), &cause.error));
    let names_parent = is_named(&failed.own);
    let of_cause = |cause: &Cause| match cause.objection {
        _ if !named.is_empty() && !names_parent && !is_named(cause) => Verdict::NotNamed,
        Some(why) => Verdict::Objection(why),
        None if cause.blames_input && named.is_empty() => Verdict::BadInput,
        None => Verdict::Redrive,
    };
    failed.children.iter().map(of_cause).min().unwrap_or_else(|| of_cause(&failed.own))
}

fn errors_of(failed: &Failed) -> String {
    let name = |cause: &Cause| if cause.error.is_empty() { "(no name)".to_owned() } else { one_line(&cause.error) };
    match Vec::from_iter(BTreeSet::from_iter(failed.children.iter().map(name))).join(", ") {
        of_children if of_children.is_empty() => name(&failed.own),
        of_children => format!("{of_children}, in the children of a distributed Map"),
    }
}

/// Returns those to redrive. For each error, the oldest come first.
fn show(found: Vec<Failed>, named: &[String]) -> CliResult<Vec<Execution>> {
    let mut alike = BTreeMap::<_, Vec<Execution>>::new();
    for failed in found {
        alike.entry((errors_of(&failed), judge(&failed, named))).or_default().push(failed.execution);
    }
    let mut chosen = Vec::new();
    for ((errors, verdict), executions) in alike {
        let words = match verdict {
            Verdict::Redrive => "to be redriven".to_owned(),
            Verdict::BadInput => {
                "skipped, because the state blames this error on the input. To redrive anyway, name it with --error"
                    .to_owned()
            }
            Verdict::Objection(why) => format!("skipped, because {why}. Fix the cause, and start a new execution"),
            Verdict::NotNamed => "skipped, because --error doesn't name this error".to_owned(),
        };
        let example = one_line(&executions[0].arn);
        print(format_args!("{:>6}  {errors}: {words}\n        such as {example}", executions.len()))?;
        if verdict == Verdict::Redrive {
            chosen.extend(executions.into_iter().rev());
        }
    }
    Ok(chosen)
}

fn is_agreed(executions: usize) -> io::Result<bool> {
    write!(io::stdout(), "Redrive {executions} execution(s)? [y/N] ")?;
    io::stdout().flush()?;
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

async fn redrive(service: &Aws, executions: &[Execution], problems: &mut Problems) -> CliResult {
    let progress = Progress::counting("Redriving", executions.len());
    let results = REDRIVES.for_each(executions, async |it| progress.count(service.redrive(it)).await).await;
    drop(progress);
    let mut redriven = 0;
    for (execution, result) in executions.iter().zip(results) {
        let Err((action, error)) = result else {
            redriven += 1;
            continue;
        };
        print(format_args!("refused: {}", one_line(&execution.arn)))?;
        let problem = match error.code.as_deref() {
            Some("ExecutionNotRedrivable") => {
                "Step Functions can't redrive an execution that is running, that ended over 14 days ago, or whose \
                 history is full. `aws stepfunctions describe-execution` shows the reason"
                    .to_owned()
            }
            _ => failed((action, error)).to_string(),
        };
        *problems.entry(problem).or_default() += 1;
    }
    print(format_args!("Redrove {redriven} of {} execution(s).", executions.len()))
}

fn span(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text.trim()).map_err(|_| "give a time with its unit, like 30m, 2h or 3d".to_owned())
}
