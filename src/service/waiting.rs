//! What one running execution's history says about the tasks that it waits for.

use std::collections::{BTreeSet, HashMap, HashSet};

use aws_sdk_sfn::types::{HistoryEvent, HistoryEventType};

#[derive(Default)]
pub(super) struct Waits {
    /// Each task that is in the queue or awaits its retry: its activity, and since when, in seconds since 1970.
    pub(super) tasks: Vec<(String, f64)>,
    /// The items that an inline Map has yet to start, for each activity that its other items have used.
    pub(super) later_tasks: Vec<(String, usize)>,
    /// Every activity that it has used.
    pub(super) activities: BTreeSet<String>,
    /// The runs of distributed Maps that have not ended. Their tasks are in other executions' histories.
    pub(super) map_runs: Vec<String>,
}

/// How the Map and Parallel states of a history lie in each other. Each goes by the id of its `…StateStarted`, and 0 is
/// what came before these events.
#[derive(Default)]
struct Nesting {
    holder_of: HashMap<i64, i64>,
    outer_of: HashMap<i64, i64>,
    /// The id of its last event. What is still open in it then is aborted.
    ended_at: HashMap<i64, i64>,
}

impl Nesting {
    fn of(events: &[HistoryEvent]) -> Self {
        use HistoryEventType::*;
        let mut nesting = Self::default();
        for event in events {
            let holder = nesting.holder_of.get(&event.previous_event_id).copied().unwrap_or(0);
            let holder = match event.r#type {
                MapStateStarted | ParallelStateStarted => {
                    nesting.outer_of.insert(event.id, holder);
                    event.id
                }
                MapStateFailed | ParallelStateFailed | MapStateSucceeded | ParallelStateSucceeded => {
                    if holder != 0 || matches!(event.r#type, MapStateFailed | ParallelStateFailed) {
                        nesting.ended_at.insert(holder, event.id);
                    }
                    nesting.outer_of.get(&holder).copied().unwrap_or(0)
                }
                _ => holder,
            };
            nesting.holder_of.insert(event.id, holder);
        }
        nesting
    }

    /// Innermost first.
    fn holders(&self, event: &HistoryEvent) -> impl Iterator<Item = i64> {
        std::iter::successors(self.holder_of.get(&event.id), |holder| self.outer_of.get(holder)).copied()
    }

    fn is_over(&self, event: &HistoryEvent) -> bool {
        self.holders(event).any(|holder| self.ended_at.get(&holder).is_some_and(|ended| *ended > event.id))
    }
}

/// `events` are oldest first. Each links to the one before it in its branch, so the last of a branch says what it waits for.
pub(super) fn read(events: &[HistoryEvent]) -> Waits {
    use HistoryEventType::*;
    let (nesting, mut waits) = (Nesting::of(events), Waits::default());
    let followed: HashSet<_> = events.iter().map(|event| event.previous_event_id).collect();
    let mut activity_of: HashMap<i64, &String> = HashMap::new();
    let mut used_in: HashMap<i64, BTreeSet<&String>> = HashMap::new();
    let mut items_started: HashMap<i64, usize> = HashMap::new();
    for event in events {
        let is_open = !followed.contains(&event.id) && !nesting.is_over(event);
        match event.r#type {
            ActivityScheduled | ActivityStarted | ActivityFailed | ActivityTimedOut => {
                let own = event.activity_scheduled_event_details.as_ref().map(|details| &details.resource);
                let Some(activity) = own.or(activity_of.get(&event.previous_event_id).copied()) else { continue };
                activity_of.insert(event.id, activity);
                for holder in nesting.holders(event) {
                    used_in.entry(holder).or_default().insert(activity);
                }
                if is_open && event.r#type != ActivityStarted {
                    waits.tasks.push((activity.clone(), event.timestamp.as_secs_f64()));
                }
            }
            MapIterationStarted => *items_started.entry(nesting.holder_of[&event.id]).or_default() += 1,
            MapRunStarted | MapRunRedriven if is_open => {
                let started = event.map_run_started_event_details.as_ref().and_then(|it| it.map_run_arn.clone());
                let redriven = event.map_run_redriven_event_details.as_ref().and_then(|it| it.map_run_arn.clone());
                waits.map_runs.extend(started.or(redriven));
            }
            _ => {}
        }
    }
    for map in events.iter().filter(|event| event.r#type == MapStateStarted && !nesting.is_over(event)) {
        let length = map.map_state_started_event_details.as_ref().map_or(0, |details| details.length.max(0) as usize);
        let left = length.saturating_sub(items_started.get(&map.id).copied().unwrap_or(0));
        let activities = used_in.get(&map.id).into_iter().flatten().filter(|_| left > 0);
        waits.later_tasks.extend(activities.map(|activity| ((*activity).clone(), left)));
    }
    waits.activities = activity_of.into_values().cloned().collect();
    waits
}

#[cfg(test)]
mod tests {
    use aws_sdk_sfn::primitives::DateTime;
    use aws_sdk_sfn::types::{ActivityScheduledEventDetails, MapStateStartedEventDetails};

    use super::*;

    /// Each is its type and the id of the event before it. Ids count from 1, and are the times too.
    fn waits(history: &[(&str, i64)], first_read: i64) -> Waits {
        let details = ActivityScheduledEventDetails::builder().resource("activity").build().unwrap();
        let events = history.iter().zip(1..).filter(|(_, id)| *id >= first_read).map(|((kind, previous), id)| {
            let event = HistoryEvent::builder().id(id).previous_event_id(*previous).r#type((*kind).into());
            let event = event.map_state_started_event_details(MapStateStartedEventDetails::builder().length(7).build());
            event.timestamp(DateTime::from_secs(id)).activity_scheduled_event_details(details.clone()).build().unwrap()
        });
        read(&Vec::from_iter(events))
    }

    fn waiting_ids(history: &[(&str, i64)], first_read: i64) -> Vec<f64> {
        waits(history, first_read).tasks.into_iter().map(|(_, since)| since).collect()
    }

    #[test]
    fn the_items_that_an_open_map_has_yet_to_start_are_counted() {
        let history = [
            ("MapStateStarted", 0),
            ("MapIterationStarted", 1),
            ("MapIterationStarted", 1),
            ("ActivityScheduled", 2),
            ("MapIterationFailed", 3),
            ("MapStateFailed", 5),
        ];
        assert_eq!(waits(&history[..4], 1).later_tasks, [("activity".to_owned(), 5)]);
        assert_eq!(waits(&history, 1).later_tasks, []);
    }

    #[test]
    fn the_tasks_of_aborted_branches_do_not_wait_and_those_of_a_retry_and_of_an_outer_branch_do() {
        let history = [
            ("ParallelStateStarted", 0),
            ("ActivityScheduled", 1),
            ("MapStateStarted", 1),
            ("ActivityScheduled", 3),
            ("ActivityScheduled", 3),
            ("ActivityStarted", 4),
            ("ActivityFailed", 6),
            ("MapIterationAborted", 7),
            ("MapStateFailed", 7),
            ("MapStateStarted", 9),
            ("ActivityScheduled", 10),
            ("ActivityScheduled", 10),
            ("ActivityStarted", 12),
            ("ActivityFailed", 13),
            ("MapStateFailed", 14),
            ("ParallelStateFailed", 15),
            ("ActivityScheduled", 16),
        ];
        assert_eq!(waiting_ids(&history[..6], 1), [2.0, 5.0]);
        assert_eq!(waiting_ids(&history[..7], 1), [2.0, 5.0, 7.0]);
        assert_eq!(waiting_ids(&history[..11], 1), [2.0, 11.0]);
        assert_eq!(waiting_ids(&history[..11], 4), [11.0]);
        assert_eq!(waiting_ids(&history, 1), [17.0]);
    }
}
