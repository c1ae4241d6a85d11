//! Reads what the watched machines say about the worker's activities.
//!
//! An execution keeps the definition that it started with, and one without the rule for requeue would fail at its
//! first requeue. So a machine's oldest running execution counts too, until that has the current definition.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tracing::warn;

use crate::config::{Config, Contract, Contracts};
use crate::lease::Digest;
use crate::model::Arn;
use crate::service::{CallFailed, Calls, Executions};

/// Each may be 1 MB long.
const AT_ONCE: usize = 4;
/// Of 1,000 running executions each, for all machines together. Every machine gets at least one.
const MOST_PAGES: usize = 10;
/// They are kept in one item.
const MAX_BYTES: usize = 100_000;
const LONGEST_READING: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Found {
    pub(super) contracts: Contracts,
    /// The definitions that no older execution runs beside.
    pub(super) caught_up: BTreeSet<Digest>,
    /// The activities whose requeue waits for older executions to end.
    pub(super) held_back: BTreeSet<String>,
}

/// One definition, without its text.
struct Definition {
    digest: Digest,
    contracts: Contracts,
}

/// The error says which machine could not be read, and what to do.
pub(super) async fn read(
    config: &Config,
    service: &dyn Executions,
    caught_up: &BTreeSet<Digest>,
) -> Result<Found, String> {
    let calls = Calls::within(LONGEST_READING);
    let reads = Vec::from_iter(config.read_machines.iter().map(|machine| current(config, service, machine, calls)));
    let definitions: Vec<_> = stream::iter(reads).buffered(AT_ONCE).try_collect().await?;
    let users = config.read_machines.iter().zip(definitions).filter(|(_, it)| !it.contracts.is_empty());
    let (known, changed): (Vec<_>, Vec<_>) = users.partition(|(_, it)| caught_up.contains(&it.digest));

    let pages = (MOST_PAGES / changed.len().max(1)).max(1);
    let reads = Vec::from_iter(changed.iter().map(|(machine, _)| oldest(config, service, machine, pages, calls)));
    let oldest: Vec<_> = stream::iter(reads).buffered(AT_ONCE).try_collect().await?;

    let mut found = Found { caught_up: known.iter().map(|(_, it)| it.digest).collect(), ..Found::default() };
    let digests = changed.iter().map(|(_, it)| it.digest);
    let is_same =
        |(digest, oldest): &(Digest, &Option<Definition>)| oldest.as_ref().is_some_and(|it| it.digest == *digest);
    found.caught_up.extend(digests.zip(&oldest).filter(is_same).map(|(digest, _)| digest));
    known.into_iter().chain(changed).for_each(|(_, definition)| definition.add_to(&mut found.contracts));
    let with_rule = |contracts: &Contracts| {
        BTreeSet::from_iter(contracts.iter().filter(|(_, it)| it.requeues).map(|(activity, _)| activity.clone()))
    };
    let by_current_definitions = with_rule(&found.contracts);
    oldest.into_iter().flatten().for_each(|definition| definition.add_to(&mut found.contracts));
    found.held_back = &by_current_definitions - &with_rule(&found.contracts);

    if serde_json::json!(found.contracts).to_string().len() > MAX_BYTES {
        return Err("the states name over 100 KB of errors; name fewer, or give the settings yourself".to_owned());
    }
    Ok(found)
}

async fn current(config: &Config, service: &dyn Executions, machine: &Arn, calls: Calls) -> Result<Definition, String> {
    match calls.retry("states:DescribeStateMachine", || service.describe_machine(machine)).await {
        Ok(described) => Definition::parse(config, machine, &described.definition),
        // It has no executions either.
        Err(failed) if failed.error.code.as_deref() == Some("StateMachineDoesNotExist") => {
            Definition::parse(config, machine, "{}")
        }
        Err(failed) => Err(about(machine, &failed)),
    }
}

/// The definition of the machine's oldest running execution, as far as these pages reach.
async fn oldest(
    config: &Config,
    service: &dyn Executions,
    machine: &Arn,
    pages: usize,
    calls: Calls,
) -> Result<Option<Definition>, String> {
    let reading = async {
        let (mut oldest, mut page) = (None, None);
        for _ in 0..pages {
            let listed = calls.retry("states:ListExecutions", || service.running(machine, page.as_deref())).await?;
            oldest = listed.oldest.or(oldest);
            page = listed.next_page;
            if page.is_none() {
                break;
            }
        }
        let Some(execution) = oldest else { return Ok(None) };
        let describe = || service.definition_of(machine.region(), &execution);
        calls.retry("states:DescribeStateMachineForExecution", describe).await.map(Some)
    };
    match reading.await {
        Ok(text) => text.map(|text| Definition::parse(config, machine, &text)).transpose(),
        // To go without the rule would lose executions for sure.
        Err(failed) => {
            warn!(
                "executions that are running are taken to have the current definition, as {}",
                about(machine, &failed)
            );
            Ok(None)
        }
    }
}

fn about(machine: &Arn, failed: &CallFailed) -> String {
    format!("for {machine}, {failed}")
}

impl Definition {
    fn parse(config: &Config, machine: &Arn, text: &str) -> Result<Self, String> {
        let json = serde_json::from_str(text).map_err(|error| format!("{machine} can't be read as JSON: {error}"))?;
        let mut contracts = Contracts::new();
        Contract::add_all(&mut contracts, &json, |arn| config.activities.iter().any(|spec| spec.arn.as_str() == arn));
        Ok(Self { digest: Digest::of(&format!("{machine} {}", Digest::of(text))), contracts })
    }

    fn add_to(self, all: &mut Contracts) {
        self.contracts.into_iter().for_each(|(activity, contract)| contract.add_to(all, &activity));
    }
}
