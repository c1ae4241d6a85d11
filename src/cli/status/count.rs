//! Counts one queue's tasks, and finds the executions that have waited longest.

use std::collections::HashSet;

use serde::Serialize;

use super::console;
use super::queue::Queue;
use crate::config::LONGEST_WAIT_FOR_TURN;
use crate::lease::{Millis, millis};
use crate::service::backlog::{Backlog, SampledTask};
use crate::service::task_history::Stage;

const MOST_OLDEST: usize = 10;
/// A count that may be further from the truth than this is marked as an estimate.
const TOLERANCE: f64 = 0.05;

pub(super) struct Count {
    pub(super) waiting: Waiting,
    pub(super) running: u64,
    /// How many of the waiting tasks are in a `Retry` rule's wait, and the longest such wait that any of them has had.
    pub(super) retrying: u64,
    pub(super) longest_retry_wait: Millis,
    /// How long the next task has been there for a worker to take.
    pub(super) longest_in_queue: Millis,
    pub(super) oldest: Vec<WaitingExecution>,
}

/// Programs read this and the next as JSON, so the field names must not change.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Waiting {
    pub(super) tasks: u64,
    pub(super) longest_seconds: u64,
    pub(super) at_least: bool,
    pub(super) estimate: bool,
}

#[derive(Clone, Serialize)]
pub(super) struct WaitingExecution {
    /// Its ARN.
    pub(super) execution: String,
    /// Since its task was first scheduled.
    pub(super) seconds: u64,
    pub(super) last_error: Option<String>,
    pub(super) console_url: Option<String>,
}

impl Count {
    /// `tasks` are those of the backlog that are this queue's.
    pub(super) fn new(queue: &Queue, backlog: &Backlog, tasks: &[&SampledTask], now: Millis) -> Self {
        let in_stage = |stage| tasks.iter().copied().filter(move |task| task.record.stage == stage);
        let time_in_stage = |task: &SampledTask| now.saturating_sub(task.record.since);
        let [not_scheduled, queued, retrying, taken] =
            [Stage::NotScheduled, Stage::Queued, Stage::AwaitingRetry, Stage::Taken].map(|it| total(in_stage(it)));

        // A worker requeues a task that it can't start in time, so one that was taken earlier must be running.
        let is_new = |task: &&SampledTask| time_in_stage(task) <= millis(LONGEST_WAIT_FOR_TURN);
        let taken_lately = total(in_stage(Stage::Taken).filter(is_new));
        let claimed_ahead = claimed_ahead(queue, taken).min(taken_lately);
        let waiting = not_scheduled + queued + retrying + claimed_ahead;
        let uncertain = not_scheduled + if may_hold_tasks_back(queue) { taken_lately } else { 0.0 };

        let mut candidates = Vec::from_iter(in_stage(Stage::Queued).chain(in_stage(Stage::AwaitingRetry)));
        // We don't know which of the taken tasks have yet to start. The latest are the likeliest.
        let mut newest_taken = Vec::from_iter(in_stage(Stage::Taken));
        newest_taken.sort_by_key(|task| time_in_stage(task));
        candidates.extend(newest_taken.into_iter().take(claimed_ahead.round() as usize));
        let oldest = oldest(candidates, now);

        // A sample may have few of the running tasks or none, so then the worker's own figure is better.
        let running = match backlog.is_estimate && queue.has_item {
            true => queue.held_tasks().running as f64,
            false => taken - claimed_ahead,
        };
        let retry_waits = in_stage(Stage::AwaitingRetry).map(|it| it.record.longest_retry_wait.max(time_in_stage(it)));
        Self {
            waiting: Waiting {
                tasks: waiting.round() as u64,
                longest_seconds: oldest.first().map_or(0, |execution| execution.seconds),
                at_least: backlog.is_partial,
                estimate: backlog.is_estimate || uncertain > TOLERANCE * waiting,
            },
            running: running.round() as u64,
            retrying: retrying.round() as u64,
            longest_retry_wait: retry_waits.max().unwrap_or(0),
            longest_in_queue: in_stage(Stage::Queued).map(time_in_stage).max().unwrap_or(0),
            oldest,
        }
    }
}

pub(super) fn total<'a>(tasks: impl Iterator<Item = &'a SampledTask>) -> f64 {
    // An empty sum would be -0.
    tasks.fold(0.0, |total, task| total + task.tasks())
}

/// How many of the `taken` tasks are waiting inside the worker.
fn claimed_ahead(queue: &Queue, taken: f64) -> f64 {
    let held = queue.held_tasks();
    let not_running = (taken - held.running as f64).max(0.0);
    // A stopped group's tasks come and go, so the worker's last write may have missed them.
    if queue.stopped_groups().is_empty() { not_running.min(held.not_started as f64) } else { not_running }
}

/// Under nothing but a limit on concurrency, the worker takes a task only when it can start it.
fn may_hold_tasks_back(queue: &Queue) -> bool {
    let (spec, limits, scope) = (queue.spec, queue.limits(), queue.scope());
    let has_rate = limits.tasks_per_second.is_some() || limits.units_per_minute.is_some() || scope.has_learned_limit();
    let takes_turns = spec.groups.is_some() || spec.batch.is_some() || spec.limit.is_some();
    has_rate || takes_turns || queue.pause().is_some() || queue.held_tasks().not_started > 0
}

/// One entry for each execution, even if several of its tasks wait.
fn oldest(mut tasks: Vec<&SampledTask>, now: Millis) -> Vec<WaitingExecution> {
    tasks.sort_by_key(|task| (task.record.first_scheduled, &task.execution));
    let mut seen = HashSet::new();
    let each_once = tasks.into_iter().filter(|task| seen.insert(&task.execution));
    Vec::from_iter(each_once.take(MOST_OLDEST).map(|task| WaitingExecution {
        execution: task.execution.to_string(),
        seconds: now.saturating_sub(task.record.first_scheduled) / 1_000,
        last_error: task.record.last_error.clone(),
        console_url: console::execution_url(&task.execution),
    }))
}
