//! Keeps what the watched machines say, and has them read again when that is due.
//!
//! One item in the table holds the last reading for the whole fleet. So the machines are read once in five minutes
//! however many processes there are, and a reading that fails changes nothing. A task that times out may show that a
//! definition has changed, so then they are read sooner.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::reading::Reading;
use super::{Plan, definitions};
use crate::config::{Config, Contracts, LivePolicies, Policies, Policy};
use crate::drain::Host;
use crate::lease::stored;
use crate::model::{REPLY_MARGIN, before, sleep_until_some};
use crate::service::Calls;

/// While another worker is reading, this one checks for the result this often.
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);
const TIME_FOR_TABLE: Duration = Duration::from_secs(2);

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
            // More heartbeats are always safe, and a task may time out long before a backlog has been listed.
            if let Some(current) = reading.so_far.get(spec.arn.as_str()) {
                policy.heartbeat = policy.heartbeat.min(Policy::new(spec, Some(current)).heartbeat);
            }
            policy.is_known = !is_read || reading.contracts.is_some() || reading.next_read > now.wall;
            Arc::new(policy)
        });
        let is_fresh = reading.next_read > now.wall && !matches!(senders, Senders::Doubtful { .. });
        let due = if is_fresh { now.moment_of(reading.next_read) } else { now.instant };
        Policies { each: each.collect(), due: is_read.then_some(due), is_settled: is_fresh || !is_read }
    }

    /// Runs `work`, and beside it keeps `live` up to date. A reading that is under way at the end is dropped.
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
                self.refresh(host, live, senders).await;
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

    /// Updates `live` whenever it has learned something.
    async fn refresh(&self, host: &Host, live: &LivePolicies, senders: Senders) {
        let (is_doubted, publish) = (live.take_doubt(), || self.publish(host, live, senders));
        let is_fresh = || !self.machines.0.lock().is_due(is_doubted, host.clock.now());
        if !is_fresh() {
            self.unwatched.load(&self.config, host, TIME_FOR_TABLE).await;
        }
        while !is_fresh() {
            let is_own_turn = self.take_turn(host, is_doubted).await;
            publish();
            if is_own_turn {
                return live.while_reading(self.read(host, publish)).await;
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
        let before = Reading { so_far: Contracts::new(), ..self.machines.0.lock().clone() };
        let on_current = |contracts: &Contracts| {
            self.machines.0.lock().so_far.clone_from(contracts);
            publish();
        };
        let (known, survey) = (before.contracts.as_ref(), before.survey.clone());
        let result = definitions::read(&self.config, service, known, survey, on_current).await;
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

/// Runs `drain`, and then lets a reading that is under way finish. If each were dropped with its drain, short drains would
/// never get through a long list of executions, and requeues would never come on.
pub(super) async fn finishing_reading<T>(host: &Host, live: &LivePolicies, drain: impl Future<Output = T>) -> T {
    let result = drain.await;
    tokio::select! {
        biased;
        () = live.until_not_reading() => {}
        () = host.stop.signalled() => {}
        () = sleep_until_some(host.lifetime.deadline().map(|deadline| before(deadline, REPLY_MARGIN))) => {}
    }
    result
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
