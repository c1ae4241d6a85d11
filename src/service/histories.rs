//! The calls that list executions and read their histories, for the operator's commands.

use aws_sdk_sfn::types::{ExecutionListItem, ExecutionStatus, HistoryEvent};

use super::aws::Aws;
use super::{Call, Read, retry_briefly};
use crate::model::Arn;

/// The most that either call gives at once.
pub(super) const PAGE: i32 = 1_000;

/// Newest first.
pub(super) struct Page<T> {
    pub(super) items: Vec<T>,
    pub(super) next: Option<String>,
}

impl<T> Page<T> {
    fn new(items: Vec<T>, token: Option<String>) -> Self {
        Self { items, next: token.filter(|token| !token.is_empty()) }
    }
}

/// When it ended, or else when it was last started or redriven, in milliseconds since 1970. AWS lists by this time.
pub(super) fn latest_change(execution: &ExecutionListItem) -> u64 {
    let dates = [Some(execution.start_date), execution.redrive_date, execution.stop_date].into_iter().flatten();
    dates.map(|date| (date.as_secs_f64() * 1_000.0) as u64).max().unwrap_or_default()
}

impl Aws {
    /// A machine's own, or else those that one run of its distributed Map has started.
    pub(super) async fn executions(
        &self,
        machine: &Arn,
        map_run: Option<&str>,
        status: Option<ExecutionStatus>,
        page: Option<String>,
    ) -> Read<Page<ExecutionListItem>> {
        let list = || -> Call<_> {
            let request = self.clients.get(machine.region()).list_executions().set_status_filter(status.clone());
            let request = match map_run {
                Some(map_run) => request.map_run_arn(map_run),
                None => request.state_machine_arn(machine.as_str()),
            };
            let request = request.max_results(PAGE).set_next_token(page.clone());
            Box::pin(async { self.clients.check(request.send().await).await })
        };
        let page = retry_briefly("states:ListExecutions", list).await?;
        Ok(Page::new(page.executions, page.next_token))
    }

    /// Without inputs and outputs.
    pub(super) async fn events(
        &self,
        region: &str,
        execution: &str,
        most: i32,
        page: Option<String>,
    ) -> Read<Page<HistoryEvent>> {
        let read = || -> Call<_> {
            let request = self.clients.get(region).get_execution_history().execution_arn(execution).reverse_order(true);
            let request = request.include_execution_data(false).max_results(most).set_next_token(page.clone());
            Box::pin(async { self.clients.check(request.send().await).await })
        };
        let page = retry_briefly("states:GetExecutionHistory", read).await?;
        Ok(Page::new(page.events, page.next_token))
    }

    /// The executions that a distributed Map has yet to start.
    pub(super) async fn pending_in(&self, region: &str, map_run: &str) -> Read<usize> {
        let describe = || -> Call<_> {
            let request = self.clients.get(region).describe_map_run().map_run_arn(map_run);
            Box::pin(async { self.clients.check(request.send().await).await })
        };
        let counts = retry_briefly("states:DescribeMapRun", describe).await?.execution_counts;
        Ok(counts.map_or(0, |it| it.pending + it.pending_redrive.unwrap_or(0)).try_into().unwrap_or(0))
    }
}
