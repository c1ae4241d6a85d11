//! Finds the failed executions of the workers' state machines, and why each failed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::error::{CliResult, failed};
use super::fleet::Fleet;
use super::output::print_error;
use super::progress::Progress;
use super::search;
use crate::config::settings::WATCH_ARNS;
use crate::config::{Contract, Contracts};
use crate::lease::{Clock, millis};
use crate::model::Arn;
use crate::service::Read;
use crate::service::aws::Aws;
use crate::service::ending::Ending;
use crate::service::redrive::{Execution, FailureLister, HISTORIES};

/// What went wrong, and how often.
pub(super) type Problems = BTreeMap<String, usize>;

pub(super) struct Failed {
    pub(super) execution: Execution,
    pub(super) own: Cause,
    /// If a distributed Map failed it, what that Map's children failed with.
    pub(super) children: BTreeSet<Cause>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cause {
    pub(super) error: String,
    /// Why a redrive would fail again or do harm, if it would.
    pub(super) objection: Option<&'static str>,
    /// The states that use the activity give this error no retry, so it means a bad input.
    pub(super) blames_input: bool,
}

/// The latest come first. An execution that can't be read is left out, and is counted in `problems`.
pub(super) async fn find(
    fleets: &[Fleet],
    service: &Aws,
    within: Duration,
    no_search: bool,
    problems: &mut Problems,
) -> CliResult<Vec<Failed>> {
    let search = search::for_fleets(fleets, no_search).await;
    search.unread.iter().for_each(|what| print_error(format_args!("warning: can't read {what}")));
    let machines = search.with_watched(fleets);
    if machines.is_empty() {
        let fix = format!("Set {WATCH_ARNS}, or pass --worker or --stack");
        return Err(format!("the worker's state machines are not known. {fix}").into());
    }

    let progress = Progress::waiting("Listing the failed executions");
    let (lister, since) = (FailureLister::new(service), Clock::System.now().saturating_sub(millis(within)));
    let mut listed = Vec::new();
    for machine in &machines {
        listed.extend(lister.list(machine, None, since).await.into_iter().filter_map(|it| note(it, problems)));
    }
    let contracts = read_contracts(service, &listed, problems).await;
    // Without its definition, we couldn't tell which of a machine's executions had bad inputs.
    listed.retain(|execution| contracts.contains_key(&execution.machine));
    drop(progress);
    let endings = read_endings(service, &listed, problems).await;

    let progress = Progress::waiting("Listing the failed children of distributed Maps");
    let (mut children, mut parents) = (Vec::new(), Vec::new());
    for (position, (execution, ending)) in listed.iter().zip(&endings).enumerate() {
        let Some(run) = ending.as_ref().and_then(|ending| ending.map_run.as_deref()) else { continue };
        let own = lister.list(&execution.machine, Some(run), 0).await;
        children.extend(own.into_iter().filter_map(|it| note(it, problems)));
        parents.resize(children.len(), position);
    }
    drop(progress);
    let mut endings_of_children = Vec::from_iter(listed.iter().map(|_| Vec::new()));
    for (parent, ending) in parents.into_iter().zip(read_endings(service, &children, problems).await) {
        endings_of_children[parent].extend(ending);
    }

    let all = listed.into_iter().zip(endings).zip(endings_of_children);
    Ok(Vec::from_iter(all.filter_map(|((execution, ending), of_children)| {
        let cause = |ending| cause_of(ending, &contracts[&execution.machine]);
        Some(Failed { own: cause(ending?), children: of_children.into_iter().map(cause).collect(), execution })
    })))
}

fn cause_of(Ending { error, objection, activity, .. }: Ending, contracts: &Contracts) -> Cause {
    let contract = activity.and_then(|activity| contracts.get(&activity));
    Cause { blames_input: contract.is_some_and(|contract| contract.input_errors.contains(&error)), error, objection }
}

/// What today's definitions say, for each machine that has a failed execution.
async fn read_contracts(service: &Aws, listed: &[Execution], problems: &mut Problems) -> BTreeMap<Arn, Contracts> {
    let machines = Vec::from_iter(BTreeSet::from_iter(listed.iter().map(|execution| execution.machine.clone())));
    let read = service.read_definitions(&machines, |machine, definition| {
        let mut contracts = Contracts::new();
        Contract::add_all(&mut contracts, &serde_json::from_str(definition).unwrap_or_default(), |_| true);
        (machine.clone(), contracts)
    });
    read.await.into_iter().filter_map(|read| note(read, problems)).collect()
}

async fn read_endings(service: &Aws, executions: &[Execution], problems: &mut Problems) -> Vec<Option<Ending>> {
    if let seconds @ 5.. = HISTORIES.time_for(executions.len()).as_secs() {
        print_error(format_args!(
            "Reading the errors of {} executions will take {seconds} s, to stay within the Step Functions quota.",
            executions.len()
        ));
    }
    let progress = Progress::counting("Reading the errors", executions.len());
    let endings = HISTORIES.for_each(executions, async |it| progress.count(service.ending_of(it)).await).await;
    endings.into_iter().map(|ending| note(ending, problems).flatten()).collect()
}

fn note<T>(read: Read<T>, problems: &mut Problems) -> Option<T> {
    read.map_err(|error| *problems.entry(failed(error).to_string()).or_default() += 1).ok()
}
