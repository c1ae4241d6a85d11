//! A state machine as the handler. Each task starts one execution, its job, and is answered when that has ended.
//!
//! This only starts the job. The `jobs` module has taken a slot for it by then, and sees it to its end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::config::ActivitySpec;
use crate::handler::{Answer, BoxFuture, Context, Failure, Handler, Nature, Reply, Scope, Starting, names};
use crate::model::{Arn, Error, ErrorKind, Resource, before, states};
use crate::service::{CALL_TIMEOUT, Executions, GaveUp, MachineDescription, ServiceError, ServiceFault, retry, within};

const START: &str = "states:StartExecution";
/// A start is given up this long before its task would be cancelled, since that would stop a job which did start.
const BEFORE_CUTOFF: Duration = Duration::from_secs(1);
/// No job has this name. Asking for it shows whether the worker may read the machine's executions.
const NO_JOB: &str = "sfn-activity-worker-permission-check";

struct Machine {
    arn: Arn,
    /// Once is enough for a process, and the quota for DescribeExecution is small.
    is_checked: Arc<AtomicBool>,
}

pub(super) fn handler(spec: &ActivitySpec) -> Result<Arc<dyn Handler>, String> {
    let arn = spec.job_machine.clone();
    let arn =
        arn.ok_or_else(|| format!("write it as {}, with no version or alias", Resource::StateMachine.pattern()))?;
    Ok(Arc::new(Machine { arn, is_checked: Arc::default() }))
}

impl Handler for Machine {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        Box::pin(start_job(self.arn.clone(), input, context))
    }

    fn start(&self, scope: &Arc<Scope>) -> Option<Starting> {
        if self.is_checked.load(Ordering::Relaxed) {
            return None;
        }
        let machine = self.arn.clone();
        let is_checked = self.is_checked.clone();
        let scope = scope.clone();
        Some(Box::pin(async move {
            require_usable(&machine, &scope).await?;
            is_checked.store(true, Ordering::Relaxed);
            Ok(())
        }))
    }
}

fn executions(scope: &Scope) -> &dyn Executions {
    scope.backends.executions.as_deref().expect("every host that has a table should have executions")
}

async fn require_usable(machine: &Arn, scope: &Scope) -> Result<(), Error> {
    let refuse = |why: &str| {
        let message = format!("{machine} can't be the handler of {}: {why}", scope.spec.name);
        Error::new(ErrorKind::HandlerUnavailable, message)
    };
    let failed = |action: &str, error: ServiceError| {
        let refusal = refuse(&format!("{action} failed: {error}. {}", error.advice(action)));
        if error.is_worth_a_retry(scope.deadlines.lifetime) { refusal.passing() } else { refusal }
    };
    let described = within(CALL_TIMEOUT, executions(scope).describe_machine(machine)).await;
    let MachineDescription { definition, is_express, .. } =
        described.map_err(|error| failed("states:DescribeStateMachine", error))?;
    if is_express {
        return Err(refuse(
            "the executions of an Express state machine can't be read or stopped. Use a Standard state machine",
        ));
    }
    if serde_json::from_str(&definition).is_ok_and(|definition| has_task_on(&definition, &scope.spec.arn)) {
        return Err(refuse(
            "it has a Task state that uses this activity, so its jobs would wait for each other's slots. Use a \
             separate state machine that does only the job's work",
        ));
    }
    let asked = within(CALL_TIMEOUT, executions(scope).describe(machine, NO_JOB)).await;
    asked.map(drop).map_err(|error| failed("states:DescribeExecution", error))
}

fn has_task_on(definition: &Value, activity: &Arn) -> bool {
    states::all(definition).iter().any(|task| task.resource == activity.as_str())
}

async fn start_job(machine: Arn, input: String, context: Context) -> Answer {
    let slot = context.notes().job.clone().ok_or_else(|| Failure::not_started("its job has no slot"))?;
    if Instant::now() >= slot.start_by {
        return Err(Failure::not_started(
            "too much time passed between reserving a slot for its job and starting the job",
        ));
    }
    let set_may_be_running = |may_be_running| {
        if let Some(slot) = &mut context.notes().job {
            slot.may_be_running = may_be_running;
        }
    };
    let end = || context.cutoff().map(|(at, _)| before(at, BEFORE_CUTOFF)).into_iter().chain([slot.start_by]).min();
    let scope = context.scope();

    set_may_be_running(true);
    match retry(START, scope.deadlines.lifetime, end, || executions(scope).start(&machine, &slot.name, &input)).await {
        // The name is made from the token, so only this task can have taken it.
        Ok(()) | Err(GaveUp { error: ServiceError { fault: ServiceFault::Conflict, .. }, .. }) => {
            info!(job = slot.name, "the task's job has started");
        }
        // Failing the task would start a second job beside one that may be running.
        Err(GaveUp { error, may_have_landed: true }) => {
            warn!(job = slot.name, %error, "{START} got no clear reply. If no job has started, the task is tried again");
        }
        Err(GaveUp { error, may_have_landed: false }) => {
            set_may_be_running(slot.may_be_running);
            return Err(refusal(&machine, &error));
        }
    }
    Ok(Reply::Deferred)
}

fn refusal(machine: &Arn, error: &ServiceError) -> Failure {
    if error.fault == ServiceFault::Rejected {
        return Failure::new(names::INVALID_INPUT, format!("{START} rejected the input: {error}"));
    }
    let cause = format!("{START} on {machine} failed: {error}. {}", error.advice(START));
    Failure::retryable(cause).of_nature(Nature::NotCalled)
}
