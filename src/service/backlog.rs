//! How many tasks wait. AWS has no call for that, so it is read from running executions' histories.

use std::collections::{BTreeMap, HashMap, HashSet};

use aws_sdk_sfn::types::{ExecutionStatus, HistoryEvent, HistoryEventType};

use super::aws::Aws;
use super::{Call, ServiceError, retry_briefly};
use crate::model::Arn;

/// One history is one call, and an account may make 400 of those in a burst.
pub(crate) const MAX_HISTORIES: usize = 200;

#[derive(Default)]
pub(crate) struct Backlog {
    /// By activity ARN: when each waiting task was scheduled, in seconds since 1970.
    pub(crate) waiting: BTreeMap<String, Vec<f64>>,
    /// Some executions or events went unread, so there may be more.
    pub(crate) is_partial: bool,
    pub(crate) machines_read: usize,
    /// The others, each with its error and the action that met it.
    pub(crate) unread: Vec<(Arn, (&'static str, ServiceError))>,
}

impl Aws {
    pub(crate) async fn backlog(&self, machines: &[Arn]) -> Backlog {
        let mut backlog = Backlog::default();
        for machine in machines {
            match self.add_waiting(&mut backlog, machine, MAX_HISTORIES / machines.len()).await {
                Ok(()) => backlog.machines_read += 1,
                Err(error) => {
                    backlog.is_partial = true;
                    backlog.unread.push((machine.clone(), error));
                }
            }
        }
        backlog
    }

    /// Reads at most `share` of the machine's executions.
    async fn add_waiting(
        &self,
        backlog: &mut Backlog,
        machine: &Arn,
        share: usize,
    ) -> Result<(), (&'static str, ServiceError)> {
        let (mut running, has_more) = retry_briefly("states:ListExecutions", || self.running(machine)).await?;
        backlog.is_partial |= has_more || running.len() > share;
        // The list is newest first, and the oldest have waited longest.
        for execution in running.split_off(running.len().saturating_sub(share)) {
            let read = || self.latest_events(machine.region(), &execution);
            let (events, has_more) = retry_briefly("states:GetExecutionHistory", read).await?;
            backlog.is_partial |= has_more;
            for (activity, since) in waiting_tasks(events) {
                backlog.waiting.entry(activity).or_default().push(since);
            }
        }
        Ok(())
    }

    fn running<'a>(&'a self, machine: &'a Arn) -> Call<'a, (Vec<String>, bool)> {
        let request = self.clients.get(machine.region()).list_executions().state_machine_arn(machine.as_str());
        Box::pin(async move {
            let page = self
                .clients
                .check(request.status_filter(ExecutionStatus::Running).max_results(1_000).send().await)
                .await?;
            Ok((page.executions.into_iter().map(|it| it.execution_arn).collect(), page.next_token.is_some()))
        })
    }

    /// Oldest first, and whether there are older ones.
    fn latest_events<'a>(&'a self, region: &str, execution: &str) -> Call<'a, (Vec<HistoryEvent>, bool)> {
        let request = self.clients.get(region).get_execution_history().execution_arn(execution);
        let request = request.reverse_order(true).include_execution_data(false).max_results(1_000);
        Box::pin(async move {
            let mut page = self.clients.check(request.send().await).await?;
            page.events.sort_by_key(|event| event.id);
            Ok((page.events, page.next_token.is_some()))
        })
    }
}

/// The activity and the time of each task that waits. One does if no event follows its `ActivityScheduled`,
/// and no Map or Parallel around it has failed, which aborts all its branches.
fn waiting_tasks(events: Vec<HistoryEvent>) -> Vec<(String, f64)> {
    use HistoryEventType::*;
    // The Map or Parallel that each event lies in, by the id of its `…StateStarted`. 0 is what came before these events.
    let mut holder_of = HashMap::new();
    let mut outer_of = HashMap::new();
    let mut failed_at = HashMap::new();
    for event in &events {
        let holder = holder_of.get(&event.previous_event_id).copied().unwrap_or(0);
        let holder = match event.r#type {
            MapStateStarted | ParallelStateStarted => {
                outer_of.insert(event.id, holder);
                event.id
            }
            MapStateFailed | ParallelStateFailed => {
                failed_at.insert(holder, event.id);
                outer_of.get(&holder).copied().unwrap_or(0)
            }
            MapStateSucceeded | ParallelStateSucceeded => outer_of.get(&holder).copied().unwrap_or(0),
            _ => holder,
        };
        holder_of.insert(event.id, holder);
    }
    let is_aborted = |event: &HistoryEvent| {
        let mut holders = std::iter::successors(holder_of.get(&event.id), |holder| outer_of.get(holder));
        holders.any(|holder| failed_at.get(holder).is_some_and(|failed| *failed > event.id))
    };
    let followed: HashSet<_> = events.iter().map(|event| event.previous_event_id).collect();
    let last = events.iter().filter(|event| event.r#type == ActivityScheduled && !followed.contains(&event.id));
    let waiting = last.filter(|event| !is_aborted(event));
    waiting
        .filter_map(|it| Some((it.activity_scheduled_event_details.clone()?.resource, it.timestamp.as_secs_f64())))
        .collect()
}

#[cfg(test)]
mod tests {
    use aws_sdk_sfn::primitives::DateTime;
    use aws_sdk_sfn::types::ActivityScheduledEventDetails;

    use super::*;

    /// Each is its type and the id of the event before it. Ids count from 1, and are the times too.
    fn waiting_ids(history: &[(&str, i64)], first_read: i64) -> Vec<f64> {
        let details = ActivityScheduledEventDetails::builder().resource("activity").build().unwrap();
        let events = history.iter().zip(1..).filter(|(_, id)| *id >= first_read).map(|((kind, previous), id)| {
            let event = HistoryEvent::builder().id(id).previous_event_id(*previous).r#type((*kind).into());
            event.timestamp(DateTime::from_secs(id)).activity_scheduled_event_details(details.clone()).build().unwrap()
        });
        waiting_tasks(events.collect()).into_iter().map(|(_, since)| since).collect()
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
        assert_eq!(waiting_ids(&history[..7], 1), [2.0, 5.0]);
        assert_eq!(waiting_ids(&history[..11], 1), [2.0, 11.0]);
        assert_eq!(waiting_ids(&history[..11], 4), [11.0]);
        assert_eq!(waiting_ids(&history, 1), [17.0]);
    }
}
