//! What one execution's history says about its activity tasks. All times are in milliseconds since 1970.

use std::collections::{BTreeMap, HashMap, HashSet};

use aws_sdk_sfn::types::{HistoryEvent, HistoryEventType};

use super::nesting::{Nesting, time_of};
use crate::model::states::{NOT_CALLED, REQUEUED, TIMEOUT};

/// With fewer items, the ones that are still running would hide how many tasks each has.
const FEWEST_ITEMS: usize = 5;

#[derive(Default)]
pub(super) struct History {
    pub(super) tasks: Vec<TaskRecord>,
    /// The runs of distributed Maps that have not ended. Their tasks are in their children's histories.
    pub(super) map_runs: Vec<MapRun>,
}

pub(super) struct MapRun {
    pub(super) arn: String,
    pub(super) started: u64,
}

/// One task, over all its tries.
#[derive(Clone, Debug)]
pub(crate) struct TaskRecord {
    pub(crate) activity: String,
    /// 1, except that one record stands for all the items that a Map has yet to begin.
    pub(crate) count: usize,
    /// When the queue got this work to do. A Map brings all its items as it starts, although it schedules them in turn.
    pub(crate) arrived: u64,
    pub(crate) first_scheduled: u64,
    pub(crate) stage: Stage,
    /// When it reached that stage.
    pub(crate) since: u64,
    pub(crate) last_error: Option<String>,
    /// The longest that a `Retry` rule has made it wait.
    pub(crate) longest_retry_wait: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    /// Its Map has yet to begin its item.
    NotScheduled,
    Queued,
    /// A worker has it. The history doesn't show whether its handler has started.
    Taken,
    AwaitingRetry,
    Succeeded,
    Failed,
    /// Its branch or its execution ended first.
    Abandoned,
}

impl TaskRecord {
    pub(super) fn new(activity: &str, count: usize, stage: Stage, at: u64) -> Self {
        Self {
            activity: activity.to_owned(),
            count,
            arrived: at,
            first_scheduled: at,
            stage,
            since: at,
            last_error: None,
            longest_retry_wait: 0,
        }
    }

    fn apply(&mut self, event: &HistoryEvent, stage: Stage) {
        if self.stage == Stage::AwaitingRetry {
            self.longest_retry_wait = self.longest_retry_wait.max(time_of(event).saturating_sub(self.since));
        }
        (self.stage, self.since) = (stage, time_of(event));
        if let Some(error) = error_of(event) {
            self.last_error = Some(error.to_owned());
        }
    }
}

/// `events` are oldest first.
pub(super) fn read(events: &[HistoryEvent]) -> History {
    let nesting = Nesting::of(events);
    let followed: HashSet<i64> = events.iter().map(|event| event.previous_event_id).collect();
    let map_started = |event| nesting.blocks_of(event).filter_map(|id| nesting.blocks[id].started).min();
    let items_left = nesting.items_left(events);

    let mut history = History::default();
    // For each Map and activity: when the Map started, and the tasks of its latest attempt.
    let mut tasks_of_maps = BTreeMap::new();
    for (mut task, last_event) in follow_tasks(events) {
        task.arrived = map_started(last_event).unwrap_or(task.arrived);
        let is_abandoned = nesting.is_abandoned(last_event);
        task.stage = match task.stage {
            Stage::AwaitingRetry if is_abandoned || followed.contains(&last_event.id) => Stage::Failed,
            Stage::Queued | Stage::Taken if is_abandoned || followed.contains(&last_event.id) => Stage::Abandoned,
            stage => stage,
        };
        for map in nesting.blocks_of(last_event).filter(|id| items_left.contains_key(id)) {
            let (_, tasks) = tasks_of_maps.entry((map, task.activity.clone())).or_insert((task.arrived, 0));
            *tasks += usize::from(last_event.id > nesting.blocks[map].attempt_started);
        }
        history.tasks.push(task);
    }
    for ((map, activity), (arrived, tasks)) in tasks_of_maps {
        let later = tasks_to_come(items_left[&map], tasks, nesting.blocks[map].items_begun);
        history.tasks.push(TaskRecord::new(&activity, later, Stage::NotScheduled, arrived));
    }

    for event in events.iter().filter(|event| !followed.contains(&event.id) && !nesting.is_abandoned(event)) {
        let run = map_run_of(event).map(|arn| MapRun { arn: arn.to_owned(), started: time_of(event) });
        history.map_runs.extend(run);
    }
    history
}

/// We assume that a Map's items that are left will have as many tasks each as the `items_seen` had. Until enough have
/// been seen, we assume the likeliest number, which is one.
pub(super) fn tasks_to_come(items_left: usize, tasks_seen: usize, items_seen: usize) -> usize {
    if items_seen < FEWEST_ITEMS {
        return items_left;
    }
    (items_left * tasks_seen.max(1)).div_ceil(items_seen)
}

/// Each task as its own events leave it, with the last of those.
fn follow_tasks(events: &[HistoryEvent]) -> Vec<(TaskRecord, &HistoryEvent)> {
    let mut tasks: Vec<(TaskRecord, &HistoryEvent)> = Vec::new();
    let mut task_of_event: HashMap<i64, usize> = HashMap::new();
    for event in events {
        let stage = match event.r#type {
            HistoryEventType::ActivityScheduled => Stage::Queued,
            HistoryEventType::ActivityStarted => Stage::Taken,
            HistoryEventType::ActivitySucceeded => Stage::Succeeded,
            HistoryEventType::ActivityFailed | HistoryEventType::ActivityTimedOut => Stage::AwaitingRetry,
            _ => continue,
        };
        // A retry links to the failure before it, so only a task's first event links to no event of a task.
        let position = match (task_of_event.get(&event.previous_event_id), &event.activity_scheduled_event_details) {
            (Some(position), _) => *position,
            (None, Some(details)) => {
                tasks.push((TaskRecord::new(&details.resource, 1, stage, time_of(event)), event));
                tasks.len() - 1
            }
            (None, None) => continue,
        };
        task_of_event.insert(event.id, position);
        tasks[position].0.apply(event, stage);
        tasks[position].1 = event;
    }
    tasks
}

/// Only the name, since a cause may quote a task's data. For a requeue it is the name of the error that led to it, and
/// there is none if the handler was not called.
fn error_of(event: &HistoryEvent) -> Option<&str> {
    if event.r#type == HistoryEventType::ActivityTimedOut {
        return Some(TIMEOUT);
    }
    let details = event.activity_failed_event_details.as_ref()?;
    match (details.error.as_deref()?, details.cause.as_deref().and_then(|cause| cause.split_once(": "))) {
        (REQUEUED, Some((_, why))) if why.starts_with(NOT_CALLED) => None,
        (REQUEUED, Some((original, _))) => Some(original),
        (error, _) => Some(error),
    }
}

/// The run of a distributed Map that this event starts or redrives.
pub(super) fn map_run_of(event: &HistoryEvent) -> Option<&str> {
    let started = event.map_run_started_event_details.as_ref().and_then(|it| it.map_run_arn.as_deref());
    started.or(event.map_run_redriven_event_details.as_ref().and_then(|it| it.map_run_arn.as_deref()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::service::sample_histories::{ITEMS, history};

    /// Each waiting task's stage and the id of its first event, and then the items that no Map has begun.
    fn waiting(events: &[HistoryEvent]) -> (Vec<(Stage, u64)>, usize) {
        let tasks = read(events).tasks;
        let is_waiting = |task: &&TaskRecord| matches!(task.stage, Stage::Queued | Stage::AwaitingRetry);
        let later = tasks.iter().filter(|task| task.stage == Stage::NotScheduled).map(|task| task.count).sum();
        (tasks.iter().filter(is_waiting).map(|task| (task.stage, task.first_scheduled / 1_000)).collect(), later)
    }

    #[test]
    fn a_task_keeps_its_age_and_its_own_last_error_over_its_retries() {
        let mut events = history(
            "TaskStateEntered<0 ActivityScheduled<1 ActivityStarted<2 ActivityFailed<3 ActivityScheduled<4 \
             ActivityStarted<5 ActivityFailed<6 TaskStateExited<7",
        );
        let causes = ["RateLimitError: for a@example.com".to_owned(), format!("Worker.Retryable: {NOT_CALLED} …")];
        for (event, cause) in events.iter_mut().filter_map(|it| it.activity_failed_event_details.as_mut()).zip(causes) {
            (event.error, event.cause) = (Some(REQUEUED.to_owned()), Some(cause));
        }
        assert_eq!(waiting(&events[..5]).0, [(Stage::Queued, 2)]);
        assert_eq!(waiting(&events[..6]).0, []);
        assert_eq!(waiting(&events[..7]).0, [(Stage::AwaitingRetry, 2)]);
        let [task] = &read(&events).tasks[..] else { panic!("expected one task") };
        assert_eq!((task.stage, task.last_error.as_deref()), (Stage::Failed, Some("RateLimitError")));
    }

    #[test]
    fn a_map_that_is_retried_gives_up_its_first_attempt() {
        let events = history(
            "MapStateEntered<0 MapStateStarted<1 MapIterationStarted<2 MapIterationStarted<2 ActivityScheduled<3 \
             ActivityScheduled<4 ActivityStarted<5 ActivityFailed<7 MapIterationFailed<8 MapStateStarted<8 \
             MapIterationStarted<10 ActivityScheduled<11",
        );
        assert_eq!(waiting(&events[..6]), (vec![(Stage::Queued, 5), (Stage::Queued, 6)], ITEMS - 2));
        assert_eq!(waiting(&events), (vec![(Stage::Queued, 12)], ITEMS - 1));
        assert!(read(&events).tasks.iter().all(|task| task.arrived == 2_000));
    }

    #[test]
    fn the_items_that_are_left_count_for_as_many_tasks_as_the_others_had() {
        let item = |number: usize, tasks: usize| {
            let first = 3 + number * (1 + tasks);
            format!("MapIterationStarted<2 {}", format!("ActivityScheduled<{first} ").repeat(tasks))
        };
        let map = |items: String| history(&format!("MapStateEntered<0 MapStateStarted<1 {items}"));
        assert_eq!(waiting(&map((0..5).map(|number| item(number, 2)).collect())).1, 2 * (ITEMS - 5));
        assert_eq!(waiting(&map(item(0, 1) + &"MapIterationStarted<2 ".repeat(4))).1, 1);
    }

    #[test]
    fn what_follows_an_inner_map_lies_in_the_outer_block() {
        let events = history(
            "ParallelStateEntered<0 ParallelStateStarted<1 ActivityScheduled<2 MapStateEntered<2 MapStateStarted<4 \
             MapIterationStarted<5 ActivityScheduled<6 ActivityStarted<7 ActivitySucceeded<8 MapStateSucceeded<9 \
             MapStateExited<9 FailStateEntered<11 ParallelStateFailed<12 ParallelStateExited<13 ActivityScheduled<14",
        );
        assert_eq!(waiting(&events[..12]), (vec![(Stage::Queued, 3)], 0));
        assert_eq!(waiting(&events), (vec![(Stage::Queued, 15)], 0));
        assert_eq!(waiting(&events[2..]), (vec![(Stage::Queued, 15)], 0), "the history's start was not read");
    }

    #[test]
    fn a_redrive_leaves_only_what_it_schedules_and_the_items_that_are_left() {
        let events = history(
            "MapStateEntered<0 MapStateStarted<1 MapIterationStarted<2 TaskStateEntered<3 ActivityScheduled<4 \
             ExecutionAborted<0 ExecutionRedriven<6 ActivityScheduled<4",
        );
        assert_eq!(waiting(&events[..6]), (vec![], 0));
        assert_eq!(waiting(&events), (vec![(Stage::Queued, 8)], ITEMS - 1));

        let events = history(
            "MapStateEntered<0 MapStateStarted<1 MapRunStarted<2 ExecutionAborted<0 ExecutionRedriven<4 \
             MapRunRedriven<2 MapRunSucceeded<6",
        );
        assert_eq!([3, 4, 6, 7].map(|length| read(&events[..length]).map_runs.len()), [1, 0, 1, 0]);
    }
}
