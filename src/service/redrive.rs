//! Finding the executions that have failed, and running them again from where they did.

use std::time::{Duration, SystemTime};

use aws_sdk_sfn::types::{ExecutionListItem, ExecutionStatus, HistoryEvent, HistoryEventType};
use tokio::time::{Instant, sleep_until};

use super::aws::Aws;
use super::{Call, Quota, Read, retry_briefly};
use crate::model::Arn;

/// Where quotas are smallest, these allow 100 and 2 a second, 400 and 20, and 800 and 150.
const LISTS: Quota = Quota { burst: 60, gap: Duration::from_secs(1) };
pub(crate) const HISTORIES: Quota = Quota { burst: 300, gap: Duration::from_millis(67) };
/// With no burst, since each redrive also wakes the worker.
pub(crate) const REDRIVES: Quota = Quota { burst: 1, gap: Duration::from_millis(20) };
/// Room for the aborted branches between an execution's end and its cause.
const LAST_EVENTS: i32 = 200;
/// What this calls an execution that has passed its machine's `TimeoutSeconds`.
const TIMED_OUT: &str = "States.Timeout";

pub(crate) struct Execution {
    pub(crate) machine: Arn,
    pub(crate) arn: String,
}

pub(crate) struct Ending {
    pub(crate) error: String,
    /// Why a redrive would only fail again, if it would.
    pub(crate) futility: Option<&'static str>,
}

impl Aws {
    /// Those that have failed or timed out since then. A machine that can't be listed is left out, with its error.
    pub(crate) async fn failed_since(&self, machines: &[Arn], since: SystemTime) -> Vec<Read<Execution>> {
        let is_recent = |item: &ExecutionListItem| {
            item.stop_date.and_then(|ended| SystemTime::try_from(ended).ok()).is_none_or(|ended| ended >= since)
        };
        let (began, mut calls, mut found) = (Instant::now(), 0, Vec::new());
        for machine in machines {
            let mut pages = vec![(ExecutionStatus::TimedOut, None), (ExecutionStatus::Failed, None)];
            while let Some((status, token)) = pages.pop() {
                calls += 1;
                sleep_until(began + LISTS.time_for(calls)).await;
                let page = match self.executions(machine, None, status.clone(), token).await {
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
                let recent = page.items.into_iter().filter(is_recent);
                found.extend(recent.map(|item| Ok(Execution { machine: machine.clone(), arn: item.execution_arn })));
            }
        }
        found
    }

    /// Nothing, if it has been redriven since it was listed.
    pub(crate) async fn ending_of(&self, execution: &Execution) -> Read<Option<Ending>> {
        let mut events = self.events(execution.machine.region(), &execution.arn, LAST_EVENTS, None).await?.items;
        events.sort_by_key(|event| -event.id);
        Ok(ending(&events))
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

/// `events` are newest first.
fn ending(events: &[HistoryEvent]) -> Option<Ending> {
    use HistoryEventType::*;
    let (last, earlier) = events.split_first()?;
    let error = match last.r#type {
        ExecutionTimedOut => return Some(Ending { error: TIMED_OUT.to_owned(), futility: None }),
        ExecutionFailed => last.execution_failed_event_details.as_ref().and_then(|details| details.error.clone()),
        _ => return None,
    };
    let only_passes_it_on = |event: &&HistoryEvent| {
        matches!(event.r#type, MapIterationFailed | MapStateFailed | ParallelStateFailed)
            || event.r#type.as_str().ends_with("Aborted")
    };
    let futility = match earlier.iter().find(|event| !only_passes_it_on(event)).map(|event| &event.r#type) {
        Some(FailStateEntered) => Some("a redrive would enter the same Fail state"),
        _ if error.as_deref() == Some("States.Runtime") => {
            Some("a redrive would use the same definition and data that caused the failure")
        }
        _ => None,
    };
    Some(Ending { error: error.unwrap_or_default(), futility })
}
