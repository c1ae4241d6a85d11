//! Reads what the watched machines say about the worker's activities.
//!
//! An execution keeps the definition that it started with, and one without the rule for requeue would fail at its
//! first requeue. So the definitions of all running executions count, beside the current ones.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::revisions;
use crate::config::{Config, Contract, Contracts};
use crate::model::Arn;
use crate::service::{CallFailed, Calls, Executions, MachineDescription};

/// Each may be 1 MB long.
const AT_ONCE: usize = 4;
/// Of 1,000 running executions each, beside every machine's first. That is a fifth of ListExecutions' burst.
const MOST_FURTHER_PAGES: usize = 20;
/// They are kept in one item, and twice during a survey.
const MAX_BYTES: usize = 100_000;
const LONGEST_READING: Duration = Duration::from_secs(30);

pub(super) struct Found {
    pub(super) contracts: Contracts,
    /// The activities whose requeue waits for older executions to end, or to be looked at.
    pub(super) held_back: BTreeSet<String>,
    /// If this reading could not finish it.
    pub(super) survey: Option<Survey>,
    /// The rest of the survey may turn requeue on.
    pub(super) is_urgent: bool,
    pub(super) pages: usize,
}

/// One pass through all running executions. A long backlog takes several readings, so this is stored data.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Survey {
    /// By the ARN of each machine that has more to list. Without a token, it goes on from the first page.
    next_pages: BTreeMap<String, Option<String>>,
    /// What it has found so far.
    contracts: Contracts,
}

/// What is left of a machine's list after one page.
enum Rest {
    Nothing,
    From(Option<String>),
}

struct Reader<'a> {
    config: &'a Config,
    service: &'a dyn Executions,
    calls: Calls,
}

/// Goes on from what was `known` and from an `unfinished` survey. `on_current` gets what the current definitions say,
/// before the running executions are listed. The error says which machine could not be read, and what to do.
pub(super) async fn read(
    config: &Config,
    service: &dyn Executions,
    known: Option<&Contracts>,
    unfinished: Option<Survey>,
    on_current: impl FnOnce(&Contracts),
) -> Result<Found, String> {
    let reader = Reader { config, service, calls: Calls::within(LONGEST_READING) };
    let reads = Vec::from_iter(config.read_machines.iter().map(|machine| reader.current(machine)));
    let described: Vec<_> = stream::iter(reads).buffered(AT_ONCE).try_collect().await?;
    let machines = Vec::from_iter(config.read_machines.iter().zip(described).filter_map(|(arn, it)| Some((arn, it?))));
    let mut by_current_definitions = Contracts::new();
    for (machine, current) in &machines {
        let added = reader.add(&mut by_current_definitions, &current.definition);
        added.map_err(|error| format!("{machine} can't be read as JSON: {error}"))?;
    }
    on_current(&by_current_definitions);

    let (mut survey, pages) = reader.survey(&machines, unfinished).await;
    merge(&mut survey.contracts, by_current_definitions.clone());
    if serde_json::json!(survey.contracts).to_string().len() > MAX_BYTES {
        return Err("the states name over 100 KB of errors; name fewer, or give the settings yourself".to_owned());
    }
    let is_finished = survey.next_pages.is_empty();
    let mut contracts =
        if is_finished { survey.contracts.clone() } else { allowing_for_the_rest(&survey.contracts, known) };
    for (activity, current) in &by_current_definitions {
        contracts.entry(activity.clone()).and_modify(|contract| contract.take_meanings_from(current));
    }
    Ok(Found {
        held_back: &with_rule(&by_current_definitions) - &with_rule(&contracts),
        is_urgent: with_rule(&survey.contracts) != with_rule(&contracts),
        contracts,
        survey: (!is_finished).then_some(survey),
        pages,
    })
}

/// The executions that a survey has yet to reach say what they said before, or else allow no requeue.
fn allowing_for_the_rest(found: &Contracts, known: Option<&Contracts>) -> Contracts {
    let mut contracts = found.clone();
    for (activity, contract) in found {
        let unknown = || Contract { requeues: false, ..contract.clone() };
        let rest = known.and_then(|known| known.get(activity)).cloned().unwrap_or_else(unknown);
        rest.add_to(&mut contracts, activity);
    }
    contracts
}

fn with_rule(contracts: &Contracts) -> BTreeSet<String> {
    contracts.iter().filter(|(_, contract)| contract.requeues).map(|(activity, _)| activity.clone()).collect()
}

fn merge(all: &mut Contracts, more: Contracts) {
    more.into_iter().for_each(|(activity, contract)| contract.add_to(all, &activity));
}

impl Reader<'_> {
    /// Nothing, for a machine that doesn't exist.
    async fn current(&self, machine: &Arn) -> Result<Option<MachineDescription>, String> {
        match self.calls.retry("states:DescribeStateMachine", || self.service.describe_machine(machine)).await {
            Ok(described) => Ok(Some(described)),
            Err(failed) if failed.error.code.as_deref() == Some("StateMachineDoesNotExist") => Ok(None),
            Err(failed) => Err(format!("for {machine}, {failed}")),
        }
    }

    fn add(&self, contracts: &mut Contracts, definition: &str) -> serde_json::Result<()> {
        let is_served = |arn: &str| self.config.activities.iter().any(|spec| spec.arn.as_str() == arn);
        Contract::add_all(contracts, &serde_json::from_str(definition)?, is_served);
        Ok(())
    }

    /// Every reading looks at the newest executions, which show a version that has just come into use. Then it takes the
    /// survey some pages further. Also returns how many pages it asked for.
    async fn survey(&self, machines: &[(&Arn, MachineDescription)], unfinished: Option<Survey>) -> (Survey, usize) {
        let is_new = unfinished.is_none();
        let Survey { next_pages: mut earlier_pages, mut contracts } = unfinished.unwrap_or_default();
        let reads = Vec::from_iter(machines.iter().map(|(machine, current)| self.page(machine, current, None)));
        let first_pages: Vec<_> = stream::iter(reads).buffered(AT_ONCE).collect().await;

        let (mut next_pages, mut further_pages) = (BTreeMap::new(), 0);
        for ((machine, current), (found, after_first)) in machines.iter().zip(first_pages) {
            merge(&mut contracts, found);
            let mut rest = match after_first {
                Rest::From(_) if !is_new => earlier_pages.remove(machine.as_str()).map_or(Rest::Nothing, Rest::From),
                rest => rest,
            };
            while let Rest::From(page) = rest {
                if further_pages == MOST_FURTHER_PAGES || self.calls.is_over() {
                    next_pages.insert(machine.to_string(), page);
                    break;
                }
                further_pages += 1;
                let found;
                (found, rest) = self.page(machine, current, page).await;
                merge(&mut contracts, found);
            }
        }
        (Survey { next_pages, contracts }, machines.len() + further_pages)
    }

    /// What the executions on one page say.
    async fn page(&self, machine: &Arn, current: &MachineDescription, page: Option<String>) -> (Contracts, Rest) {
        let Self { service, calls, .. } = *self;
        let mut contracts = Contracts::new();
        let reading = async {
            let listed = calls.retry("states:ListExecutions", || service.running(machine, page.as_deref())).await?;
            // Step Functions has run these definitions, so they are JSON.
            let add = |definition: &str| _ = self.add(&mut contracts, definition);
            revisions::find(service, machine, current, &listed.executions, calls, add).await?;
            Ok::<_, CallFailed>(listed.next_page)
        };
        let rest = match reading.await {
            Ok(None) => Rest::Nothing,
            Ok(next_page) => Rest::From(next_page),
            Err(failed) if failed.error.is_transient() => Rest::From(page),
            // A token lasts for a day.
            Err(failed) if failed.error.code.as_deref() == Some("InvalidToken") && page.is_some() => Rest::From(None),
            // It will go on failing, and to go without the rule for good would lose executions for sure.
            Err(failed) => {
                warn!(
                    "the worker assumes that the running executions of {machine} use its current definition, because \
                     {failed}"
                );
                Rest::Nothing
            }
        };
        (contracts, rest)
    }
}
