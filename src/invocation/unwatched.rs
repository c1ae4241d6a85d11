//! A task that came while no watched machine ran shows that one which nobody listed uses the activity.
//!
//! From then on ticks poll all the same, and count a metric for the alarm. That lasts until the list changes,
//! or for a day after the last such task. With a table, the other processes of the fleet learn of it too.

use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tracing::warn;

use crate::config::Config;
use crate::config::settings::WATCH_ARNS;
use crate::drain::Host;
use crate::lease::stored::{self, Edited, Stored};
use crate::lease::{Millis, Table};
use crate::model::{Lifetime, Summary, before};
use crate::service::{CALL_TIMEOUT, Call, Calls, within};
use crate::telemetry::Metrics;

const LASTS: Millis = 24 * 3_600_000;
/// A process reads the table's mark this seldom, so that an idle tick stays cheap.
const READ_INTERVAL: Millis = 300_000;
/// ListExecutions is eventually consistent, so it may have missed an execution that started this long before.
const LIST_LAG: Duration = Duration::from_secs(60);
const BEFORE_DEADLINE: Duration = Duration::from_secs(1);

/// This is stored data: docs/internals/contributing.md describes it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Mark {
    revision: u64,
    until: Millis,
    /// The machines that were watched then.
    watched: Vec<String>,
    /// The names of the activities that had such a task.
    activities: Vec<String>,
}

impl Mark {
    /// One serves all of a worker's activities, as a tick does.
    pub(crate) fn id(config: &Config) -> String {
        format!("unwatched:{}", config.activities[0].arn)
    }

    /// The names of those that a machine which is not listed uses.
    pub(crate) fn activities(&self, config: &Config, now: Millis) -> &[String] {
        if self.until > now && self.watched == watched(config) { &self.activities } else { &[] }
    }
}

impl Stored for Mark {
    const REPAIR: &str = "delete it";
}

impl Edited for Mark {
    fn revision(&self) -> u64 {
        self.revision
    }
}

#[derive(Default)]
pub(super) struct Unwatched {
    mark: Mutex<Mark>,
    next_read: Mutex<Millis>,
}

impl Unwatched {
    /// Whether a tick is to poll though no watched machine runs.
    pub(super) async fn keeps_ticks_polling(&self, config: &Config, host: &Host, timeout: Duration) -> bool {
        self.load(config, host, timeout).await;
        let activities = self.activities(config, host.clock.now());
        count_metric(config, host, &activities);
        !activities.is_empty()
    }

    /// Takes over what another process has met.
    pub(super) async fn load(&self, config: &Config, host: &Host, timeout: Duration) {
        let now = host.clock.now();
        let Some(table) = host.table.as_ref().filter(|_| *self.next_read.lock() <= now) else { return };
        // If the table fails, the hourly poll will say so.
        if let Ok(stored) = within(timeout, read(&**table, &Mark::id(config))).await {
            *self.next_read.lock() = now + READ_INTERVAL;
            let mut own = self.mark.lock();
            if stored.until > own.until {
                *own = stored;
            }
        }
    }

    pub(super) fn activities(&self, config: &Config, now: Millis) -> Vec<String> {
        self.mark.lock().activities(config, now).to_vec()
    }

    /// Takes the summary of a drain that `began` though no watched machine ran.
    pub(super) async fn drained(&self, config: &Config, host: &Host, summary: &Summary, began: Instant) {
        if summary.received == 0 || may_have_run(config, host, began).await {
            return;
        }
        let with_tasks = summary.activities.iter().filter(|(_, own)| own.received > 0);
        let activities = Vec::from_iter(with_tasks.map(|(name, _)| name.clone()));
        for activity in &activities {
            warn!(
                activity,
                "a task arrived while no watched state machine was running, so scheduled invocations poll from now on. \
                 Add the task's state machine to {WATCH_ARNS}. To find it, run `check --worker`"
            );
        }
        count_metric(config, host, &activities);
        let mark = Mark { revision: 0, until: host.clock.now() + LASTS, watched: watched(config), activities };
        *self.mark.lock() = mark.clone();
        let Some(table) = &host.table else { return };
        let calls = Calls::within(time_for_call(host.lifetime));
        let replace = |stored: &mut Mark| *stored = Mark { revision: stored.revision, ..mark.clone() };
        if let Err(error) = stored::edit(&**table, &Mark::id(config), calls, None, replace).await {
            warn!(
                %error,
                "the unwatched task could not be recorded in the DynamoDB table, so only the scheduled invocations \
                 that this process handles will poll"
            );
        }
    }
}

/// Whether a watched machine may have started the tasks after all. In doubt it has, so that no alarm is false.
pub(super) async fn may_have_run(config: &Config, host: &Host, began: Instant) -> bool {
    let Some(executions) = &host.backends.executions else { return true };
    let timeout = time_for_call(host.lifetime);
    let asked = config.watched.iter().map(|machine| within(timeout, executions.time_since_last_run(machine)));
    let is_recent = |age: Duration| age <= began.elapsed() + LIST_LAG;
    join_all(asked).await.into_iter().any(|answer| answer.map_or(true, |age| age.is_some_and(is_recent)))
}

fn time_for_call(lifetime: Lifetime) -> Duration {
    let left = lifetime.deadline().map(|deadline| before(deadline, BEFORE_DEADLINE) - Instant::now());
    left.map_or(CALL_TIMEOUT, |left| left.min(CALL_TIMEOUT))
}

fn count_metric(config: &Config, host: &Host, activities: &[String]) {
    for spec in config.activities.iter().filter(|spec| activities.contains(&spec.name)) {
        let mut metrics = Metrics::new(host.metrics_output(config), spec.arn.clone());
        metrics.unwatched(Instant::now());
        metrics.flush();
    }
}

fn watched(config: &Config) -> Vec<String> {
    config.watched.iter().map(ToString::to_string).collect()
}

fn read<'a>(table: &'a dyn Table, id: &'a str) -> Call<'a, Mark> {
    Box::pin(async move { stored::read(table.get(id).await?) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_mark_opens_whole() {
        stored::assert_opens_whole::<Mark>(include_str!("../../tests/stored/unwatched-1.json"));
    }
}
