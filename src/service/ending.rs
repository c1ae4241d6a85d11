//! What the last events of a failed execution say about why it failed.

use aws_sdk_sfn::types::{HistoryEvent, HistoryEventType};

use super::task_history::map_run_of;
use crate::model::states::TIMEOUT;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Ending {
    /// An execution that has passed its machine's `TimeoutSeconds` has no error of its own, and gets a task's.
    pub(crate) error: String,
    /// Why a redrive would fail again or do harm, if it would.
    pub(crate) objection: Option<&'static str>,
    /// The activity whose task failed, if that was the cause.
    pub(crate) activity: Option<String>,
    /// The run of a distributed Map whose children failed, if that was the cause.
    pub(crate) map_run: Option<String>,
}

/// `events` are newest first. There is no ending if the execution is running again.
pub(super) fn read(events: &[HistoryEvent]) -> Option<Ending> {
    use HistoryEventType::*;
    let last = events.first()?;
    let error = match last.r#type {
        ExecutionTimedOut => return Some(Ending { error: TIMEOUT.to_owned(), ..Ending::default() }),
        ExecutionFailed => last.execution_failed_event_details.as_ref().and_then(|details| details.error.clone()),
        _ => return None,
    };
    // Other branches' events may lie between the cause and the end, so we follow the links.
    let previous =
        |event: &&HistoryEvent| events.iter().find(|it| it.id == event.previous_event_id && it.id < event.id);
    let only_passes_it_on = |event: &&HistoryEvent| {
        matches!(event.r#type, ExecutionFailed | MapIterationFailed | MapStateFailed | ParallelStateFailed)
    };
    let mut chain = std::iter::successors(Some(last), previous).skip_while(only_passes_it_on);
    let mut ending = Ending { error: error.unwrap_or_default(), ..Ending::default() };
    match chain.next().map(|cause| &cause.r#type) {
        Some(FailStateEntered) => ending.objection = Some("a redrive would enter the same Fail state"),
        Some(MapRunFailed) => ending.map_run = chain.next().and_then(map_run_of).map(str::to_owned),
        Some(ActivityFailed | ActivityTimedOut) => {
            let scheduled = chain.find_map(|event| event.activity_scheduled_event_details.as_ref());
            ending.activity = scheduled.map(|details| details.resource.clone());
        }
        _ => {}
    }
    match ending.error.as_str() {
        "States.Runtime" => {
            ending.objection = Some("a redrive would use the same definition and data that caused the failure");
        }
        "States.DataLimitExceeded" if ends_in_map_or_parallel(events) => {
            ending.objection = Some(
                "after this error a redrive runs the whole Map or Parallel state again, including what has succeeded",
            );
        }
        _ => {}
    }
    Some(ending)
}

fn ends_in_map_or_parallel(events: &[HistoryEvent]) -> bool {
    let mut kinds = events.iter().map(|event| event.r#type.as_str());
    let latest = kinds.find(|kind| kind.starts_with("Map") || kind.starts_with("Parallel"));
    latest.is_some_and(|kind| !kind.ends_with("StateExited"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::service::sample_histories::history;

    fn ending(text: &str) -> Ending {
        read(&Vec::from_iter(history(text).into_iter().rev())).unwrap()
    }

    #[test]
    fn the_cause_is_found_behind_other_branches_events() {
        let in_map = |cause: &str| {
            ending(&format!(
                "MapStateStarted<0 ActivityScheduled<1 ActivityStarted<2 {cause}<3 PassStateExited<1 \
                 MapIterationFailed<4 MapIterationAborted<4 MapStateFailed<4 ExecutionFailed<8:Bad"
            ))
        };
        assert!(in_map("FailStateEntered").objection.is_some());
        let by_task = Ending { error: "Bad".to_owned(), activity: Some("activity".to_owned()), ..Ending::default() };
        assert_eq!(in_map("ActivityFailed"), by_task);
    }

    #[test]
    fn too_much_data_is_an_objection_only_in_a_map_or_parallel_state() {
        let objects =
            |before: &str| ending(&format!("{before} ExecutionFailed<2:States.DataLimitExceeded")).objection.is_some();
        assert!(objects("MapIterationSucceeded<0 MapStateFailed<1"));
        assert!(objects("ParallelStateStarted<0 TaskStateExited<1"));
        assert!(!objects("MapStateExited<0 PassStateEntered<1"));
    }
}
