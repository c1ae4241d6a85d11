//! The Step Functions operations that the HTTP front serves, as JSON in and JSON out.

use serde_json::{Map, Value, json};
use tokio::time::Instant;

use super::execution::{Ending, Execution, Stage, Step};
use super::model::Model;
use super::refusal::Refusal;
use super::{StandIn, arn};
use crate::lease::Clock;
use crate::model::{Arn, Resource};
use crate::service::Report;

const ROLE: &str = "arn:aws:iam::123456789012:role/stand-in";

struct Fields(Map<String, Value>);

impl Fields {
    fn optional(&self, name: &str) -> Option<&str> {
        self.0.get(name).and_then(Value::as_str)
    }

    fn text(&self, name: &str) -> Result<&str, Refusal> {
        self.optional(name).ok_or_else(|| Refusal::new("ValidationException", format!("{name} is required")))
    }

    fn arn(&self, resource: Resource) -> Result<Arn, Refusal> {
        let text = self.text(&format!("{}Arn", resource.label()))?;
        Arn::parse(text, resource).ok_or_else(|| Refusal::new("InvalidArn", format!("expected {}", resource.pattern())))
    }
}

pub(super) async fn call(stand_in: &StandIn, operation: &str, fields: Map<String, Value>) -> Result<Value, Refusal> {
    let fields = Fields(fields);
    if operation != "GetActivityTask" {
        return stand_in.with(|model, now| answer_at_once(model, now, operation, &fields));
    }
    let (activity, worker) = (fields.arn(Resource::Activity)?, fields.optional("workerName").unwrap_or_default());
    Ok(match stand_in.with(|model, now| model.poll(now, &activity, worker))?.await {
        Ok(task) => json!({"taskToken": task.token.as_str(), "input": task.input}),
        Err(_) => json!({}),
    })
}

fn answer_at_once(model: &mut Model, now: Instant, operation: &str, fields: &Fields) -> Result<Value, Refusal> {
    let clock = model.clock;
    let date = epoch(clock, now);
    let execution_id = |model: &Model| model.execution_id(fields.text("executionArn")?);
    Ok(match operation {
        "SendTaskHeartbeat" => model.heartbeat(now, fields.text("taskToken")?).map(|()| json!({}))?,
        "SendTaskSuccess" => {
            let report = Report::Success { output: fields.text("output")?.to_owned() };
            model.report(now, fields.text("taskToken")?, &report).map(|()| json!({}))?
        }
        "SendTaskFailure" => {
            let [error, cause] = ["error", "cause"].map(|name| fields.optional(name).unwrap_or_default().to_owned());
            model.report(now, fields.text("taskToken")?, &Report::Failure { error, cause }).map(|()| json!({}))?
        }
        "CreateActivity" => {
            let activity = arn(Resource::Activity, fields.text("name")?)?;
            model.create_activity(&activity);
            json!({"activityArn": activity.as_str(), "creationDate": date})
        }
        "DescribeActivity" => {
            let activity = fields.arn(Resource::Activity)?;
            model.require_activity(&activity)?;
            describe(&activity, Resource::Activity, date)
        }
        "ListActivities" => {
            json!({"activities": Vec::from_iter(model.activities.keys().map(|arn| describe(arn, Resource::Activity, date)))})
        }
        "CreateStateMachine" => {
            if fields.optional("type") == Some("EXPRESS") {
                return Err(Refusal::new("InvalidDefinition", "Express workflows have no activities"));
            }
            let machine = arn(Resource::StateMachine, fields.text("name")?)?;
            model.create_machine(now, &machine, fields.text("definition")?)?;
            json!({"stateMachineArn": machine.as_str(), "creationDate": date})
        }
        "DescribeStateMachine" => {
            let machine = model.machine(&fields.arn(Resource::StateMachine)?)?;
            let mut description = describe(&machine.arn, Resource::StateMachine, date);
            description["definition"] = json!(machine.source);
            description["roleArn"] = json!(ROLE);
            description["revisionId"] = json!(machine.revision_id());
            description
        }
        "UpdateStateMachine" => {
            model.update_machine(now, &fields.arn(Resource::StateMachine)?, fields.text("definition")?)?;
            json!({"updateDate": date})
        }
        "DescribeStateMachineForExecution" => {
            let machine = &model.executions[execution_id(model)?].machine;
            json!({"stateMachineArn": machine.arn.as_str(), "name": machine.arn.name(), "definition": machine.source,
                "roleArn": ROLE, "updateDate": epoch(clock, machine.updated), "revisionId": machine.revision_id()})
        }
        "ListStateMachines" => {
            let machines = model.machines.keys().map(|arn| describe(arn, Resource::StateMachine, date));
            json!({"stateMachines": Vec::from_iter(machines)})
        }
        "StartExecution" => {
            let input = fields.optional("input").unwrap_or("{}");
            let id = model.start(now, &fields.arn(Resource::StateMachine)?, fields.optional("name"), input.into())?;
            json!({"executionArn": model.executions[id].arn, "startDate": date})
        }
        "StopExecution" => {
            model.stop(now, execution_id(model)?);
            json!({"stopDate": date})
        }
        "RedriveExecution" => model.redrive(now, execution_id(model)?).map(|()| json!({"redriveDate": date}))?,
        "DescribeExecution" => describe_execution(clock, &model.executions[execution_id(model)?]),
        "ListExecutions" => list_executions(model, fields)?,
        "GetExecutionHistory" => {
            history(clock, &model.executions[execution_id(model)?], fields.0.get("reverseOrder") == Some(&json!(true)))
        }
        _ => {
            let message = format!("the stand-in has no operation {operation:?}; use LocalStack for more");
            return Err(Refusal::new("UnknownOperationException", message));
        }
    })
}

fn epoch(clock: Clock, at: Instant) -> f64 {
    clock.now() as f64 / 1_000.0 - at.elapsed().as_secs_f64()
}

fn describe(arn: &Arn, resource: Resource, date: f64) -> Value {
    let mut description =
        json!({format!("{}Arn", resource.label()): arn.as_str(), "name": arn.name(), "creationDate": date});
    if resource == Resource::StateMachine {
        description["type"] = json!("STANDARD");
    }
    description
}

/// An execution's status, and the type of its last event.
fn status(execution: &Execution) -> (&'static str, &'static str) {
    match execution.ending() {
        None => ("RUNNING", ""),
        Some(Ending::Succeeded { .. }) => ("SUCCEEDED", "ExecutionSucceeded"),
        Some(Ending::Failed { .. }) => ("FAILED", "ExecutionFailed"),
        Some(Ending::TimedOut) => ("TIMED_OUT", "ExecutionTimedOut"),
        Some(Ending::Aborted) => ("ABORTED", "ExecutionAborted"),
    }
}

fn list_item(clock: Clock, execution: &Execution) -> Value {
    let mut item = json!({
        "executionArn": execution.arn,
        "stateMachineArn": execution.machine.arn.as_str(),
        "name": execution.arn.rsplit(':').next(),
        "status": status(execution).0,
        "startDate": epoch(clock, execution.began),
    });
    if let Stage::Ended { at, .. } = execution.stage {
        item["stopDate"] = json!(epoch(clock, at));
    }
    item
}

fn describe_execution(clock: Clock, execution: &Execution) -> Value {
    let mut description = list_item(clock, execution);
    description["input"] = json!(*execution.input);
    match execution.ending() {
        Some(Ending::Succeeded { output }) => description["output"] = json!(output),
        Some(Ending::Failed { error, cause }) => {
            (description["error"], description["cause"]) = (json!(error), json!(cause))
        }
        _ => {}
    }
    description
}

fn list_executions(model: &Model, fields: &Fields) -> Result<Value, Refusal> {
    let size = fields.0.get("maxResults").and_then(Value::as_u64).filter(|size| *size > 0).unwrap_or(100);
    let filter = fields.optional("statusFilter");
    let is_wanted = |execution: &Execution| filter.is_none_or(|wanted| wanted == status(execution).0);
    let (page, next) =
        model.list(&fields.arn(Resource::StateMachine)?, fields.optional("nextToken"), size as usize, is_wanted)?;
    Ok(json!({"executions": Vec::from_iter(page.into_iter().map(|it| list_item(model.clock, it))), "nextToken": next}))
}

fn history(clock: Clock, execution: &Execution, newest_first: bool) -> Value {
    let steps = execution.history.iter().map(|(at, step)| {
        let event = match step {
            Step::Scheduled => {
                let activity = execution.machine.definition.task.as_ref().map(|task| task.activity.as_str());
                json!({"type": "ActivityScheduled", "activityScheduledEventDetails": {"resource": activity}})
            }
            Step::Started { worker } => {
                json!({"type": "ActivityStarted", "activityStartedEventDetails": {"workerName": worker}})
            }
            Step::Succeeded => json!({"type": "ActivitySucceeded"}),
            Step::Failed { error, cause } => {
                json!({"type": "ActivityFailed", "activityFailedEventDetails": {"error": error, "cause": cause}})
            }
            Step::TimedOut => json!({"type": "ActivityTimedOut"}),
        };
        (*at, event)
    });
    let mut end = Vec::new();
    if let Stage::Ended { at, ending } = &execution.stage {
        end.extend(execution.has_entered_fail_state().then(|| (*at, json!({"type": "FailStateEntered"}))));
        let mut event = json!({"type": status(execution).1});
        if let Ending::Failed { error, cause } = ending {
            event["executionFailedEventDetails"] = json!({"error": error, "cause": cause});
        }
        end.push((*at, event));
    }
    let events = [(execution.began, json!({"type": "ExecutionStarted"}))].into_iter().chain(steps).chain(end);
    let events = events.zip(1..).map(|((at, mut event), id)| {
        (event["id"], event["timestamp"]) = (json!(id), json!(epoch(clock, at)));
        event["previousEventId"] = json!(id - 1);
        event
    });
    let mut events = Vec::from_iter(events);
    if newest_first {
        events.reverse();
    }
    json!({"events": events})
}
