//! All of an account's state machines in a region, read within the quotas.

use std::time::Duration;

use aws_sdk_sfn::types::StateMachineType;
use tokio::time::sleep;

use super::aws::Aws;
use super::{Call, Executions, Quota, Read, retry_briefly};
use crate::model::{Arn, Resource};

/// ListStateMachines refills at 5 a second.
const BETWEEN_PAGES: Duration = Duration::from_millis(250);
/// DescribeStateMachine allows a burst of 200 and then 20 a second. This leaves a quarter of each to others.
pub(crate) const DESCRIBES: Quota = Quota { burst: 150, gap: Duration::from_millis(67) };

impl Aws {
    /// Only a Standard machine can use an activity.
    pub(crate) async fn standard_machines(&self, region: &str) -> Read<Vec<Arn>> {
        let mut machines = Vec::new();
        let mut page_token = None;
        loop {
            let (page, next) =
                retry_briefly("states:ListStateMachines", || self.page(region, page_token.clone())).await?;
            machines.extend(page);
            page_token = next.filter(|token| !token.is_empty());
            if page_token.is_none() {
                return Ok(machines);
            }
            sleep(BETWEEN_PAGES).await;
        }
    }

    fn page(&self, region: &str, token: Option<String>) -> Call<'_, (Vec<Arn>, Option<String>)> {
        let request = self.clients.get(region).list_state_machines().max_results(1_000).set_next_token(token);
        Box::pin(async move {
            let page = self.clients.check(request.send().await).await?;
            let standard = page.state_machines.iter().filter(|it| it.r#type != StateMachineType::Express);
            let arns = standard.filter_map(|it| Arn::parse(&it.state_machine_arn, Resource::StateMachine));
            Ok((arns.collect(), page.next_token))
        })
    }

    /// What `keep` makes of each machine's definition, in the same order. No other definition stays in memory.
    pub(crate) async fn read_definitions<T>(&self, machines: &[Arn], keep: impl Fn(&Arn, &str) -> T) -> Vec<Read<T>> {
        let read = async |machine: &Arn| {
            let described = retry_briefly("states:DescribeStateMachine", || self.describe_machine(machine)).await?;
            Ok(keep(machine, &described.definition))
        };
        DESCRIBES.for_each(machines, read).await
    }
}
