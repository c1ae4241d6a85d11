//! Keeps what the watched machines say, and has them read again when that is due.
//!
//! One item in the table holds the last reading for the whole fleet. So the machines are read once in five minutes
//! however many processes there are, and a reading that fails changes nothing. A task that times out may show that a
//! definition has changed, so then they are read sooner.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::Plan;
use super::definitions::{self, Found, Survey};
use crate::config::{Config, Contracts, LivePolicies, Policies, Policy};
use crate::drain::Host;
use crate::lease::stored::{self, Edited, Stored};
use crate::lease::{Digest, Millis};
use crate::model::cut;
use crate::service::Calls;

const READ_INTERVAL: Millis = 300_000;
/// With nothing kept, a reading that has failed is made again this soon, and later each time. A new role takes
/// seconds to work.
const FIRST_RETRY: Millis = 10_000;
/// A reading that comes early waits this long for each page that the last one listed, and at least `FIRST_RETRY`. That
/// keeps them within a quarter of ListExecutions' quota.
const TIME_FOR_A_PAGE: Millis = 2_000;
/// Others leave a reading to the worker that has begun it for this long, and look for its result this often.
const TURN: Millis = 4_000;
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);
const TIME_FOR_TABLE: Duration = Duration::from_secs(2);
const MAX_PROBLEM_BYTES: usize = 600;

/// This is stored data: docs/internals/contributing.md describes it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Reading {
    revision: u64,
    /// From the last time that every definition was read.
    pub(crate) contracts: Option<Contracts>,
    survey: Option<Survey>,
    pub(crate) held_back: BTreeSet<String>,
    /// Why the latest try failed, and how many have in a row.
    pub(crate) problem: Option<String>,
    failures: u32,
    next_read: Millis,
    /// No reading comes before this, whatever doubt there is.
    earliest_read: Millis,
    /// A worker is reading until then, and knows its turn by this number.
    taken_until: Millis,
    taken_by: u32,
}

impl Stored for Reading {
    const REPAIR: &str = "delete it";
}

impl Edited for Reading {
    fn revision(&self) -> u64 {
        self.revision
    }
}

impl Reading {
    /// A worker with other machines or activities has an item of its own, also during a deploy.
    pub(crate) fn id(config: &Config) -> String {
        let arns = config.read_machines.iter().chain(config.activities.iter().map(|spec| &spec.arn));
        format!("machines:{}", Digest::of(&Vec::from_iter(arns.map(|arn| arn.as_str())).join(",")))
    }

    fn is_due(&self, is_doubted: bool, now: Millis) -> bool {
        self.next_read <= now || (is_doubted && self.earliest_read <= now)
    }

    /// Says whether the caller is to read the definitions.
    fn take_turn(&mut self, own_turn: u32, is_doubted: bool, now: Millis) -> bool {
        if self.is_due(is_doubted, now) && self.taken_until <= now {
            self.taken_until = now + TURN;
            self.taken_by = own_turn;
        }
        self.is_due(is_doubted, now) && self.taken_by == own_turn
    }

    fn after(self, result: Result<Found, String>, now: Millis) -> Self {
        match result {
            Ok(Found { contracts, held_back, survey, is_urgent, pages }) => {
                let earliest_read = now + FIRST_RETRY.max(TIME_FOR_A_PAGE * pages as Millis);
                Self {
                    contracts: Some(contracts),
                    survey,
                    held_back,
                    next_read: if is_urgent { earliest_read } else { now + READ_INTERVAL },
                    earliest_read,
                    ..Self::default()
                }
            }
            Err(problem) => {
                let soon = FIRST_RETRY.saturating_mul(2_u64.saturating_pow(self.failures)).min(READ_INTERVAL);
                Self {
                    problem: Some(cut(&problem, MAX_PROBLEM_BYTES).to_owned()),
                    failures: self.failures.saturating_add(1),
                    next_read: now + if self.contracts.is_some() { READ_INTERVAL } else { soon },
                    earliest_read: now + soon,
                    taken_until: 0,
                    ..self
                }
            }
        }
    }
}

/// What this process last knew.
#[derive(Default)]
pub(super) struct Machines(Mutex<Reading>);

impl Machines {
    /// Keeps the later of the two.
    fn keep(&self, reading: Reading) {
        let mut kept = self.0.lock();
        if (reading.earliest_read, reading.next_read) > (kept.earliest_read, kept.next_read) {
            let contracts = reading.contracts.or(kept.contracts.take());
            *kept = Reading { contracts, ..reading };
        }
    }
}

/// What an invocation knows of where its tasks come from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Senders {
    Watched,
    /// No watched machine ran as it began then.
    Doubtful {
        began: Instant,
    },
    Unlisted,
}

impl Plan {
    pub(super) fn policies(&self, host: &Host, senders: Senders) -> Policies {
        let (reading, now) = (self.machines.0.lock(), host.clock.read());
        let unlisted = self.unwatched.activities(&self.config, now.wall);
        let is_read = !self.config.read_machines.is_empty() && host.backends.executions.is_some();
        let each = self.config.activities.iter().map(|spec| {
            let is_trusted = senders != Senders::Unlisted && !unlisted.contains(&spec.name);
            let contract = reading.contracts.as_ref().filter(|_| is_trusted).and_then(|it| it.get(spec.arn.as_str()));
            let mut policy = Policy::new(spec, contract);
            policy.is_known = !is_read || reading.contracts.is_some() || reading.next_read > now.wall;
            Arc::new(policy)
        });
        let is_fresh = reading.next_read > now.wall && !matches!(senders, Senders::Doubtful { .. });
        let due = if is_fresh { now.moment_of(reading.next_read) } else { now.instant };
        Policies { each: each.collect(), due: is_read.then_some(due), is_settled: is_fresh || !is_read }
    }

    /// Runs `work`, and beside it keeps `live` up to date.
    pub(super) async fn following_machines<T>(
        &self,
        host: &Host,
        live: &LivePolicies,
        mut senders: Senders,
        work: impl Future<Output = T>,
    ) -> T {
        let following = async {
            // Both only wait. An invocation that is likely to stay idle loads nothing.
            let is_wanted = tokio::select! {
                biased;
                () = live.until_wanted() => true,
                () = live.until_tasks_are_expected(), if senders == Senders::Watched => false,
            };
            if !is_wanted {
                if live.is_due() {
                    self.load(host).await;
                    self.publish(host, live, senders);
                }
                live.until_wanted().await;
            }
            loop {
                if let Senders::Doubtful { began } = senders {
                    let is_watched = super::unwatched::may_have_run(&self.config, host, began).await;
                    senders = if is_watched { Senders::Watched } else { Senders::Unlisted };
                }
                self.refresh(host, live.take_doubt(), || self.publish(host, live, senders)).await;
                live.until_wanted().await;
            }
        };
        // The readings change nothing but their own item, so one that is under way is safe to drop.
        tokio::select! {
            biased;
            never = following => never,
            result = work => result,
        }
    }

    fn publish(&self, host: &Host, live: &LivePolicies, senders: Senders) {
        live.set(self.policies(host, senders));
        self.changes.announce();
    }

    async fn load(&self, host: &Host) {
        let Some(table) = &host.table else { return };
        let (id, calls) = (Reading::id(&self.config), Calls::within(TIME_FOR_TABLE));
        let mark = self.unwatched.load(&self.config, host, TIME_FOR_TABLE);
        // If the table fails, its lease says so.
        if let (Ok(reading), ()) = tokio::join!(biased; stored::get(&**table, &id, calls), mark) {
            self.machines.keep(reading);
        }
    }

    /// Calls `publish` whenever it has learned something.
    async fn refresh(&self, host: &Host, is_doubted: bool, publish: impl Fn()) {
        let is_fresh = || !self.machines.0.lock().is_due(is_doubted, host.clock.now());
        if !is_fresh() {
            self.unwatched.load(&self.config, host, TIME_FOR_TABLE).await;
        }
        while !is_fresh() {
            let is_own_turn = self.take_turn(host, is_doubted).await;
            publish();
            if is_own_turn {
                return self.read(host, publish).await;
            }
            if !is_fresh() {
                sleep(BETWEEN_LOOKS).await;
            }
        }
        publish();
    }

    /// Without the table's word, it goes ahead.
    async fn take_turn(&self, host: &Host, is_doubted: bool) -> bool {
        let Some(table) = &host.table else { return true };
        let (id, own_turn) = (Reading::id(&self.config), fastrand::u32(..));
        let take = |reading: &mut Reading| reading.take_turn(own_turn, is_doubted, host.clock.now());
        let edited = stored::edit(&**table, &id, Calls::within(TIME_FOR_TABLE), None, take).await;
        let Ok((reading, is_own_turn)) = edited else { return true };
        self.machines.keep(reading);
        is_own_turn
    }

    async fn read(&self, host: &Host, publish: impl Fn()) {
        let service = host.backends.executions.as_deref().expect("no reading should be due without executions");
        let before = self.machines.0.lock().clone();
        let result = definitions::read(&self.config, service, before.contracts.as_ref(), before.survey.clone()).await;
        let reading = before.clone().after(result, host.clock.now());
        log(&self.config, &before, &reading);
        *self.machines.0.lock() = reading.clone();
        publish();
        let Some(table) = &host.table else { return };
        let replace = |stored: &mut Reading| {
            if reading.contracts.is_some() || stored.contracts.is_none() {
                *stored = Reading { revision: stored.revision, ..reading.clone() };
            }
        };
        let id = Reading::id(&self.config);
        if let Err(error) = stored::edit(&**table, &id, Calls::within(TIME_FOR_TABLE), None, replace).await {
            warn!(
                %error,
                "what the worker read from the state machines' definitions could not be stored, so the next process \
                 will read them again"
            );
        }
    }
}

fn log(config: &Config, before: &Reading, reading: &Reading) {
    if let Some(problem) = &reading.problem {
        let meanwhile = if reading.contracts.is_some() {
            "the worker keeps using what it read earlier"
        } else {
            "the worker follows only its settings"
        };
        return warn!("the state machines' definitions can't be read, so {meanwhile}: {problem}");
    }
    for spec in &config.activities {
        let [old, new] = [before, reading].map(|it| it.contracts.as_ref().map(|all| all.get(spec.arn.as_str())));
        if old != new {
            let Policy { requeues: requeue, breaker_failures, .. } = Policy::new(spec, new.flatten());
            let breaker_failures = breaker_failures.unwrap_or(0);
            info!(activity = spec.name, requeue, breaker_failures, "the state machines' definitions have been read");
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::lease::Attributes;

    #[test]
    fn the_stored_reading_opens_whole() {
        stored::assert_opens_whole::<Reading>(include_str!("../../tests/stored/machines-1-survey.json"));
    }

    #[test]
    fn a_reading_from_before_surveys_opens_too() {
        let sample: Attributes = serde_json::from_str(include_str!("../../tests/stored/machines-1.json")).unwrap();
        let reading: Reading = stored::read(sample.clone()).unwrap();
        // As the table has it after a write, which leaves alone what it doesn't set.
        let mut written = sample.clone();
        written.extend(stored::after(reading.revision - 1, &reading));
        assert_eq!([written.remove("survey"), written.remove("earliest_read")], [Some(json!(null)), Some(json!(0))]);
        assert_eq!(written, sample);
        assert_eq!(reading.contracts.unwrap().into_values().next().unwrap().timeout_seconds, Some(900));
    }
}
