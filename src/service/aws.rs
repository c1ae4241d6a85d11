//! Step Functions through the AWS SDK.

use std::sync::Arc;

use aws_config::SdkConfig;
use aws_sdk_sfn::Client;
use aws_sdk_sfn::config::Builder;
use aws_sdk_sfn::types::ExecutionStatus;
use tokio::sync::Semaphore;

use super::{Call, Clients, Report, Sdk, Service, Task};
use crate::model::{Arn, MAX_CALLS_IN_FLIGHT, TaskToken};

pub(crate) struct Aws {
    pub(super) clients: Clients<Client>,
    /// Each call in flight holds a socket. Polls have a bound of their own.
    calls: Semaphore,
}

impl Aws {
    pub(crate) fn new(sdk: Arc<Sdk>) -> Self {
        Self { clients: Clients::new(sdk, client), calls: Semaphore::new(MAX_CALLS_IN_FLIGHT) }
    }

    /// Does what the first HTTPS call of a process and a thread would spend most of its CPU on:
    /// reading the system's certificates, and seeding the random generator.
    pub(crate) fn warm_up(&self, region: &str) {
        self.clients.get(region);
        // If it fails, so will the first call, with a better message.
        let _ = aws_lc_rs::rand::fill(&mut [0]);
    }
}

fn client(sdk: &SdkConfig) -> Client {
    let config = Builder::from(sdk);
    // An application's name travels in the SDK's own user agent.
    #[cfg(feature = "cli")]
    let config = if sdk.app_name().is_none() { config.interceptor(super::lean::Lean) } else { config };
    Client::from_conf(config.build())
}

impl Service for Aws {
    fn poll<'a>(&'a self, activity: &'a Arn, worker: &'a str) -> Call<'a, Option<Task>> {
        Box::pin(async move {
            let request = self.clients.get(activity.region()).get_activity_task();
            let reply = request.activity_arn(activity.as_str()).worker_name(worker).send().await;
            let reply = self.clients.check(reply).await?;
            let token = reply.task_token.filter(|token| !token.is_empty());
            Ok(token.map(|token| Task { token: TaskToken::new(token), input: reply.input.unwrap_or_default() }))
        })
    }

    fn heartbeat<'a>(&'a self, region: &'a str, token: &'a TaskToken) -> Call<'a, ()> {
        Box::pin(async move {
            let _socket = self.calls.acquire().await;
            let request = self.clients.get(region).send_task_heartbeat().task_token(token.as_str());
            self.clients.check(request.send().await.map(drop)).await
        })
    }

    fn report<'a>(&'a self, region: &'a str, token: &'a TaskToken, report: &'a Report) -> Call<'a, ()> {
        let client = self.clients.get(region);
        let failure = || client.send_task_failure().task_token(token.as_str());
        let failure = match report {
            Report::Success { output } => {
                let request = client.send_task_success().task_token(token.as_str()).output(output);
                return Box::pin(async move {
                    let _socket = self.calls.acquire().await;
                    self.clients.check(request.send().await.map(drop)).await
                });
            }
            Report::Failure { error, cause } => failure().error(error).cause(cause),
            Report::BareFailure => failure(),
        };
        Box::pin(async move {
            let _socket = self.calls.acquire().await;
            self.clients.check(failure.send().await.map(drop)).await
        })
    }

    fn start_execution<'a>(&'a self, machine: &'a Arn, name: Option<&'a str>, input: &'a str) -> Call<'a, ()> {
        Box::pin(async move {
            let _socket = self.calls.acquire().await;
            let request = self.clients.get(machine.region()).start_execution().state_machine_arn(machine.as_str());
            self.clients.check(request.set_name(name.map(str::to_owned)).input(input).send().await.map(drop)).await
        })
    }

    fn has_running_execution<'a>(&'a self, machine: &'a Arn) -> Call<'a, bool> {
        Box::pin(async move {
            let request = self.clients.get(machine.region()).list_executions().state_machine_arn(machine.as_str());
            let page =
                self.clients.check(request.status_filter(ExecutionStatus::Running).max_results(1).send().await).await?;
            // An empty page with more to come settles nothing.
            Ok(!page.executions.is_empty() || page.next_token.is_some_and(|token| !token.is_empty()))
        })
    }
}
