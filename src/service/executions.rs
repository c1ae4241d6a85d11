//! The view of other machines' executions that jobs and watching need, and its adapter for the SDK.

use std::time::{Duration, SystemTime};

use aws_sdk_sfn::operation::describe_execution::DescribeExecutionOutput;
use aws_sdk_sfn::primitives::DateTime;
use aws_sdk_sfn::types::{ExecutionListItem, ExecutionStatus, StateMachineType};

use super::aws::Aws;
use super::{Call, Service};
use crate::model::Arn;

const STOP_ERROR: &str = "Worker.TaskClosed";
const STOP_CAUSE: &str = "the task that started this execution timed out, or its own execution was stopped";

pub(crate) struct MachineDescription {
    pub(crate) definition: String,
    /// It changes with each update. A machine that has had none has none.
    pub(crate) revision_id: Option<String>,
    pub(crate) is_express: bool,
}

/// The definition that an execution started with.
pub(crate) struct Revision {
    pub(crate) definition: String,
    pub(crate) id: Option<String>,
    pub(crate) made: SystemTime,
}

/// One page of a machine's running executions, which come by their latest start or redrive, newest first.
pub(crate) struct RunningPage {
    pub(crate) executions: Vec<Running>,
    pub(crate) next_page: Option<String>,
}

pub(crate) struct Running {
    pub(crate) arn: String,
    pub(crate) started: SystemTime,
    /// The version's ARN, if it was started on one or through an alias.
    pub(crate) version: Option<String>,
}

/// How far an execution has got.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Progress {
    /// The service knows no such execution. Just after a start, that may be out of date.
    #[default]
    Missing,
    Running,
    Succeeded {
        output: String,
    },
    /// Both texts may be empty.
    Failed {
        error: String,
        cause: String,
    },
    TimedOut,
    Aborted {
        error: String,
        cause: String,
    },
}

/// Each call is one attempt with no timeout. An execution is given by its machine and its name.
pub(crate) trait Executions: Send + Sync {
    fn describe_machine<'a>(&'a self, machine: &'a Arn) -> Call<'a, MachineDescription>;
    fn start<'a>(&'a self, machine: &'a Arn, name: &'a str, input: &'a str) -> Call<'a, ()>;
    fn describe<'a>(&'a self, machine: &'a Arn, name: &'a str) -> Call<'a, Progress>;
    fn stop<'a>(&'a self, machine: &'a Arn, name: &'a str) -> Call<'a, ()>;
    /// How long ago the machine last had a running execution, if it ever had one.
    fn time_since_last_run<'a>(&'a self, machine: &'a Arn) -> Call<'a, Option<Duration>>;
    fn running<'a>(&'a self, machine: &'a Arn, page: Option<&'a str>) -> Call<'a, RunningPage>;
    /// The execution is given by its ARN.
    fn definition_of<'a>(&'a self, region: &'a str, execution: &'a str) -> Call<'a, Revision>;
}

impl Executions for Aws {
    fn describe_machine<'a>(&'a self, machine: &'a Arn) -> Call<'a, MachineDescription> {
        Box::pin(async move {
            let request = self.clients.get(machine.region()).describe_state_machine();
            let reply = self.clients.check(request.state_machine_arn(machine.as_str()).send().await).await?;
            Ok(MachineDescription {
                is_express: reply.r#type == StateMachineType::Express,
                definition: reply.definition,
                revision_id: reply.revision_id,
            })
        })
    }

    fn start<'a>(&'a self, machine: &'a Arn, name: &'a str, input: &'a str) -> Call<'a, ()> {
        self.start_execution(machine, Some(name), input)
    }

    fn describe<'a>(&'a self, machine: &'a Arn, name: &'a str) -> Call<'a, Progress> {
        Box::pin(async move {
            let request = self.clients.get(machine.region()).describe_execution();
            match self.clients.check(request.execution_arn(machine.execution(name)).send().await).await {
                Ok(reply) => Ok(progress(reply)),
                Err(error) if error.code.as_deref() == Some("ExecutionDoesNotExist") => Ok(Progress::Missing),
                Err(error) => Err(error),
            }
        })
    }

    fn stop<'a>(&'a self, machine: &'a Arn, name: &'a str) -> Call<'a, ()> {
        Box::pin(async move {
            let request = self.clients.get(machine.region()).stop_execution().execution_arn(machine.execution(name));
            self.clients.check(request.error(STOP_ERROR).cause(STOP_CAUSE).send().await.map(drop)).await
        })
    }

    fn time_since_last_run<'a>(&'a self, machine: &'a Arn) -> Call<'a, Option<Duration>> {
        Box::pin(async move {
            let request = self.clients.get(machine.region()).list_executions().state_machine_arn(machine.as_str());
            let page = self.clients.check(request.max_results(1).send().await).await?;
            // The list goes by the last start, redrive or end. So the first may have started long ago.
            let ended =
                |newest: &ExecutionListItem| newest.stop_date.filter(|_| newest.status != ExecutionStatus::Running);
            let age = |newest| SystemTime::try_from(ended(newest)?).ok()?.elapsed().ok();
            Ok(page.executions.first().map(|newest| age(newest).unwrap_or_default()))
        })
    }

    fn running<'a>(&'a self, machine: &'a Arn, page: Option<&'a str>) -> Call<'a, RunningPage> {
        Box::pin(async move {
            let request = self.clients.get(machine.region()).list_executions().state_machine_arn(machine.as_str());
            let request = request.status_filter(ExecutionStatus::Running).max_results(1_000);
            let page = self.clients.check(request.set_next_token(page.map(str::to_owned)).send().await).await?;
            let listed = |it: ExecutionListItem| Running {
                arn: it.execution_arn,
                started: date(it.start_date),
                version: it.state_machine_version_arn,
            };
            Ok(RunningPage {
                executions: page.executions.into_iter().map(listed).collect(),
                next_page: page.next_token.filter(|token| !token.is_empty()),
            })
        })
    }

    fn definition_of<'a>(&'a self, region: &'a str, execution: &'a str) -> Call<'a, Revision> {
        let request = self.clients.get(region).describe_state_machine_for_execution().execution_arn(execution);
        Box::pin(async move {
            let reply = self.clients.check(request.send().await).await?;
            Ok(Revision { definition: reply.definition, id: reply.revision_id, made: date(reply.update_date) })
        })
    }
}

fn date(date: DateTime) -> SystemTime {
    date.try_into().unwrap_or(SystemTime::UNIX_EPOCH)
}

fn progress(reply: DescribeExecutionOutput) -> Progress {
    let error = reply.error.unwrap_or_default();
    let cause = reply.cause.unwrap_or_default();
    match reply.status {
        ExecutionStatus::Succeeded => Progress::Succeeded { output: reply.output.unwrap_or_else(|| "null".to_owned()) },
        ExecutionStatus::Failed => Progress::Failed { error, cause },
        ExecutionStatus::TimedOut => Progress::TimedOut,
        ExecutionStatus::Aborted => Progress::Aborted { error, cause },
        // A status that is new to this release keeps its slot.
        _ => Progress::Running,
    }
}
