//! Step Functions through the AWS SDK. No other module imports the SDK's client.

use std::collections::BTreeMap;

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_sfn::Client;
use aws_sdk_sfn::config::retry::RetryConfig;
use aws_sdk_sfn::config::timeout::TimeoutConfig;
use aws_sdk_sfn::config::{Builder, StalledStreamProtectionConfig};
use aws_sdk_sfn::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_sfn::types::ExecutionStatus;

use super::{Call, Report, Service, ServiceError, Task};
use crate::model::{Arn, TaskToken, chain};

/// The SDK's defaults. Naming the region spares a look-up that could reach for instance metadata.
pub(crate) async fn load_config(region: &str) -> SdkConfig {
    aws_config::defaults(BehaviorVersion::latest()).region(Region::new(region.to_owned())).load().await
}

/// Has its own connections, which close when it is dropped.
pub(crate) struct Aws {
    clients: BTreeMap<String, Client>,
}

impl Aws {
    pub(crate) fn new<'a>(sdk: &SdkConfig, regions: impl IntoIterator<Item = &'a str>) -> Self {
        let mut clients = BTreeMap::new();
        for region in regions {
            clients.entry(region.to_owned()).or_insert_with(|| client(sdk, region));
        }
        Self { clients }
    }

    /// A machine's definition, and whether it is an Express machine.
    #[cfg(feature = "cli")]
    pub(crate) fn describe<'a>(&'a self, machine: &'a Arn) -> Call<'a, (String, bool)> {
        Box::pin(async move {
            let request = self.clients[machine.region()].describe_state_machine();
            let reply = request.state_machine_arn(machine.as_str()).send().await?;
            Ok((reply.definition, reply.r#type == aws_sdk_sfn::types::StateMachineType::Express))
        })
    }
}

fn client(sdk: &SdkConfig, region: &str) -> Client {
    // A timeout in the user's configuration would hang up on polls, and a retry would start one
    // behind the budget's back.
    let mut timeouts =
        TimeoutConfig::builder().disable_read_timeout().disable_operation_timeout().disable_operation_attempt_timeout();
    if let Some(connect) = sdk.timeout_config().and_then(TimeoutConfig::connect_timeout) {
        timeouts = timeouts.connect_timeout(connect);
    }
    let config = Builder::from(sdk)
        .behavior_version(sdk.behavior_version().unwrap_or_else(BehaviorVersion::latest))
        .region(Region::new(region.to_owned()))
        .retry_config(RetryConfig::disabled())
        .timeout_config(timeouts.build())
        .stalled_stream_protection(StalledStreamProtectionConfig::disabled());
    // An application's name travels in the SDK's own user agent.
    #[cfg(feature = "cli")]
    let config = if sdk.app_name().is_none() { config.interceptor(super::lean::Lean) } else { config };
    Client::from_conf(config.build())
}

impl Service for Aws {
    fn poll<'a>(&'a self, activity: &'a Arn, worker: &'a str) -> Call<'a, Option<Task>> {
        Box::pin(async move {
            let request = self.clients[activity.region()].get_activity_task();
            let reply = request.activity_arn(activity.as_str()).worker_name(worker).send().await?;
            let token = reply.task_token.filter(|token| !token.is_empty());
            Ok(token.map(|token| Task { token: TaskToken::new(token), input: reply.input.unwrap_or_default() }))
        })
    }

    fn heartbeat<'a>(&'a self, region: &'a str, token: &'a TaskToken) -> Call<'a, ()> {
        Box::pin(async move {
            self.clients[region].send_task_heartbeat().task_token(token.as_str()).send().await?;
            Ok(())
        })
    }

    fn report<'a>(&'a self, region: &'a str, token: &'a TaskToken, report: &'a Report) -> Call<'a, ()> {
        let client = &self.clients[region];
        let failure = || client.send_task_failure().task_token(token.as_str());
        let failure = match report {
            Report::Success { output } => {
                let request = client.send_task_success().task_token(token.as_str()).output(output);
                return Box::pin(async move { Ok(request.send().await.map(drop)?) });
            }
            Report::Failure { error, cause } => failure().error(error).cause(cause),
            Report::BareFailure => failure(),
        };
        Box::pin(async move { Ok(failure.send().await.map(drop)?) })
    }

    fn start_execution<'a>(&'a self, machine: &'a Arn, name: Option<&'a str>, input: &'a str) -> Call<'a, ()> {
        Box::pin(async move {
            let request = self.clients[machine.region()].start_execution().state_machine_arn(machine.as_str());
            request.set_name(name.map(str::to_owned)).input(input).send().await?;
            Ok(())
        })
    }

    fn has_running_execution<'a>(&'a self, machine: &'a Arn) -> Call<'a, bool> {
        Box::pin(async move {
            let request = self.clients[machine.region()].list_executions().state_machine_arn(machine.as_str());
            let page = request.status_filter(ExecutionStatus::Running).max_results(1).send().await?;
            // An empty page with more to come settles nothing.
            Ok(!page.executions.is_empty() || page.next_token.is_some_and(|token| !token.is_empty()))
        })
    }
}

impl<E: ProvideErrorMetadata + std::error::Error + 'static> From<SdkError<E>> for ServiceError {
    fn from(error: SdkError<E>) -> Self {
        match (error.code(), error.raw_response()) {
            (Some(code), _) => Self::refused(code, error.message().unwrap_or_default()),
            // The parser's own message could quote the body.
            (None, Some(reply)) => Self::no_reply(format!("an unreadable reply with HTTP status {}", reply.status())),
            (None, None) => Self::no_reply(chain(&error)),
        }
    }
}
