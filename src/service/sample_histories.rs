//! Histories for tests, in a short notation.

use aws_sdk_sfn::primitives::DateTime;
use aws_sdk_sfn::types::{
    ActivityFailedEventDetails, ActivityScheduledEventDetails, ExecutionFailedEventDetails, HistoryEvent,
    MapRunStartedEventDetails, MapStateStartedEventDetails,
};

/// The length of every Map.
pub(super) const ITEMS: usize = 7;

/// Each word is an event's type and the id of the event that it links to, as in `ActivityStarted<3`. An execution's
/// error follows a colon. Ids count from 1, and are also the events' times in seconds.
pub(super) fn history(text: &str) -> Vec<HistoryEvent> {
    text.split_whitespace().zip(1..).map(|(word, id)| event(word, id)).collect()
}

fn event(word: &str, id: i64) -> HistoryEvent {
    let (word, error) = word.split_once(':').unwrap_or((word, ""));
    let (kind, previous) = word.split_once('<').unwrap();
    let event = HistoryEvent::builder().id(id).timestamp(DateTime::from_secs(id));
    let event = event.r#type(kind.into()).previous_event_id(previous.parse().unwrap());
    let event = match kind {
        "ActivityScheduled" => event.activity_scheduled_event_details(
            ActivityScheduledEventDetails::builder().resource("activity").build().unwrap(),
        ),
        "ActivityFailed" => event.activity_failed_event_details(ActivityFailedEventDetails::builder().build()),
        "ExecutionFailed" => {
            event.execution_failed_event_details(ExecutionFailedEventDetails::builder().error(error).build())
        }
        "MapStateStarted" => {
            event.map_state_started_event_details(MapStateStartedEventDetails::builder().length(ITEMS as i32).build())
        }
        "MapRunStarted" | "MapRunRedriven" => {
            event.map_run_started_event_details(MapRunStartedEventDetails::builder().map_run_arn("run").build())
        }
        _ => event,
    };
    event.build().unwrap()
}
