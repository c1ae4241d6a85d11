//! How many tasks wait. AWS has no call for that, so it is read from running executions' histories.

use std::collections::{BTreeMap, HashSet};

use aws_sdk_sfn::types::{ExecutionStatus, HistoryEventType};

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
}

impl Aws {
    /// The error comes with the action that met it.
    pub(crate) async fn backlog(&self, machines: &[Arn]) -> Result<Backlog, (&'static str, ServiceError)> {
        let mut backlog = Backlog::default();
        for machine in machines {
            let (mut running, has_more) = retry_briefly("states:ListExecutions", || self.running(machine)).await?;
            let share = MAX_HISTORIES / machines.len();
            backlog.is_partial |= has_more || running.len() > share;
            // The list is newest first, and the oldest have waited longest.
            for execution in running.split_off(running.len().saturating_sub(share)) {
                let read = || self.waiting_tasks(machine.region(), &execution);
                let (tasks, has_more) = retry_briefly("states:GetExecutionHistory", read).await?;
                backlog.is_partial |= has_more;
                tasks
                    .into_iter()
                    .for_each(|(activity, since)| backlog.waiting.entry(activity).or_default().push(since));
            }
        }
        Ok(backlog)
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

    /// A task waits if no event follows its `ActivityScheduled`. Newest first, a page shows that by itself.
    fn waiting_tasks<'a>(&'a self, region: &str, execution: &str) -> Call<'a, (Vec<(String, f64)>, bool)> {
        let request = self.clients.get(region).get_execution_history().execution_arn(execution);
        let request = request.reverse_order(true).include_execution_data(false).max_results(1_000);
        Box::pin(async move {
            let page = self.clients.check(request.send().await).await?;
            let followed: HashSet<_> = page.events.iter().map(|event| event.previous_event_id).collect();
            let last = page.events.into_iter().filter(|event| !followed.contains(&event.id));
            let waiting = last.filter(|event| event.r#type == HistoryEventType::ActivityScheduled);
            let tasks = waiting
                .filter_map(|it| Some((it.activity_scheduled_event_details?.resource, it.timestamp.as_secs_f64())));
            Ok((tasks.collect(), page.next_token.is_some()))
        })
    }
}
