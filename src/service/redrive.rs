//! Finding the executions that have failed, and running them again from where they did.

use std::cell::Cell;
use std::time::Duration;

use aws_sdk_sfn::types::{ExecutionListItem, ExecutionStatus};
use tokio::time::{Instant, sleep_until};

use super::aws::Aws;
use super::ending::{self, Ending};
use super::histories::latest_change;
use super::{Call, Quota, Read, retry_briefly};
use crate::model::Arn;

/// Where quotas are smallest, these allow 100 and 2 a second, 400 and 20, and 800 and 150.
const LISTS: Quota = Quota { burst: 60, gap: Duration::from_secs(1) };
pub(crate) const HISTORIES: Quota = Quota { burst: 360, gap: Duration::from_millis(55) };
/// With no burst, since each redrive also wakes the worker.
pub(crate) const REDRIVES: Quota = Quota { burst: 1, gap: Duration::from_millis(8) };
/// Room for the aborted branches between an execution's end and its cause.
const LAST_EVENTS: i32 = 200;

pub(crate) struct Execution {
    pub(crate) machine: Arn,
    pub(crate) arn: String,
}

/// Lists failed executions, and keeps all its listings together within the quota.
pub(crate) struct FailureLister<'a> {
    service: &'a Aws,
    began: Instant,
    calls: Cell<usize>,
}

impl<'a> FailureLister<'a> {
    pub(crate) fn new(service: &'a Aws) -> Self {
        Self { service, began: Instant::now(), calls: Cell::new(0) }
    }

    /// Those that have failed or timed out since this time, in milliseconds since 1970. They are the machine's own, or
    /// else the children of one run of its distributed Map. If the listing fails, its error comes last.
    pub(crate) async fn list(&self, machine: &Arn, map_run: Option<&str>, since: u64) -> Vec<Read<Execution>> {
        let is_recent = |item: &ExecutionListItem| latest_change(item) >= since;
        let mut found = Vec::new();
        let mut pages = vec![(ExecutionStatus::TimedOut, None), (ExecutionStatus::Failed, None)];
        while let Some((status, token)) = pages.pop() {
            self.calls.update(|calls| calls + 1);
            sleep_until(self.began + LISTS.time_for(self.calls.get())).await;
            let page = match self.service.executions(machine, map_run, Some(status.clone()), token).await {
                Ok(page) => page,
                Err(error) => {
                    found.push(Err(error));
                    break;
                }
            };
            // They come by their ends, the latest first.
            if page.next.is_some() && (page.items.is_empty() || page.items.iter().any(is_recent)) {
                pages.push((status, page.next));
            }
            // The child of an Express Map has no history.
            let recent = page.items.into_iter().filter(|it| is_recent(it) && !it.execution_arn.contains(":express:"));
            found.extend(recent.map(|item| Ok(Execution { machine: machine.clone(), arn: item.execution_arn })));
        }
        found
    }
}

impl Aws {
    /// Nothing, if it has been redriven since it was listed.
    pub(crate) async fn ending_of(&self, execution: &Execution) -> Read<Option<Ending>> {
        let mut events = self.events(execution.machine.region(), &execution.arn, LAST_EVENTS, None).await?.items;
        events.sort_by_key(|event| -event.id);
        Ok(ending::read(&events))
    }

    pub(crate) async fn redrive(&self, execution: &Execution) -> Read<()> {
        // The same for each attempt, so that one whose reply was lost is not made twice.
        let token = format!("{:032x}", fastrand::u128(..));
        let redrive = || -> Call<()> {
            let request = self.clients.get(execution.machine.region()).redrive_execution();
            let request = request.execution_arn(&execution.arn).client_token(&token);
            Box::pin(async { self.clients.check(request.send().await.map(drop)).await })
        };
        retry_briefly("states:RedriveExecution", redrive).await
    }
}
