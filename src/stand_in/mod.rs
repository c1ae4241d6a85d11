//! A stand-in for AWS: the model with a clock, and its front in memory.

// Without the command line, nothing reads the parts of the model that its HTTP front shows.
#![cfg_attr(not(feature = "main"), allow(dead_code))]

pub(crate) mod definition;
mod ending;
pub(crate) mod execution;
mod executions;
mod flow;
#[cfg(feature = "main")]
pub(crate) mod http;
mod items;
pub(crate) mod model;
mod objects;
#[cfg(feature = "main")]
mod operations;
pub(crate) mod refusal;
mod table;
pub(crate) mod table_limits;
#[cfg(feature = "main")]
mod table_operations;
pub(crate) mod vendor;
pub(crate) mod wiring;

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::config::ActivitySpec;
use crate::handler::names;
use crate::model::states::TIMEOUT;
use crate::model::{Arn, Resource, TaskToken, sleep_until_some};
use crate::service::{Call, Report, Service, Task};
use model::Model;
use refusal::Refusal;

#[derive(Clone)]
pub(crate) struct StandIn(Arc<Inner>);

struct Inner {
    model: Mutex<Model>,
    next_timer: watch::Sender<Option<Instant>>,
    began: Instant,
}

impl StandIn {
    /// Its timers run on the current Tokio runtime, until the last clone is dropped.
    pub(crate) fn new() -> Self {
        let (next_timer, changes) = watch::channel(None);
        let inner = Arc::new(Inner { model: Mutex::default(), next_timer, began: Instant::now() });
        tokio::spawn(keep_time(Arc::downgrade(&inner), changes));
        Self(inner)
    }

    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Model, Instant) -> T) -> T {
        let mut model = self.0.model.lock();
        let now = Instant::now();
        model.advance(now);
        let result = action(&mut model, now);
        let next = model.next_timer();
        self.0.next_timer.send_if_modified(|old| std::mem::replace(old, next) != next);
        result
    }

    /// Adds a machine whose only state is a Task on `activity`, with the fields of `state`.
    pub(crate) fn add_machine(&self, name: &str, activity: &Arn, mut state: Value) -> Result<Arn, Refusal> {
        state["Type"] = json!("Task");
        state["Resource"] = json!(activity.as_str());
        state["End"] = json!(true);
        self.with(|model, _| model.create_activity(activity));
        self.add_definition(name, &json!({"StartAt": "Work", "States": {"Work": state}}).to_string())
    }

    /// Adds the release machine that the template deploys.
    pub(crate) fn add_release_machine(&self, name: &str, activity: &Arn) -> Result<Arn, Refusal> {
        let definition = include_str!("../../statemachines/release.asl.json");
        self.add_definition(name, &definition.replace("${ActivityArn}", activity.as_str()))
    }

    /// Adds a machine for jobs, each of which waits this long and then gives its input back.
    pub(crate) fn add_job_machine(&self, machine: &Arn, seconds: u32) -> Result<(), Refusal> {
        let definition =
            json!({"StartAt": "Job", "States": {"Job": {"Type": "Wait", "Seconds": seconds, "End": true}}});
        self.with(|model, now| model.create_machine(now, machine, &definition.to_string()))
    }

    pub(crate) fn add_definition(&self, name: &str, definition: &str) -> Result<Arn, Refusal> {
        let arn = arn(Resource::StateMachine, name)?;
        self.with(|model, now| model.create_machine(now, &arn, definition))?;
        Ok(arn)
    }
}

/// The fields of a Task with no timeout, and no `Retry` but the rules that the activity's settings need.
pub(crate) fn plain_state(spec: &ActivitySpec) -> Value {
    match (&spec.groups, spec.given.requeues) {
        (Some(_), _) => json!({"Retry": [names::requeue_rule(), {"ErrorEquals": [TIMEOUT]}]}),
        (None, Some(true)) => json!({"Retry": [names::requeue_rule()]}),
        (None, _) => json!({}),
    }
}

/// The ARN that the stand-in gives a resource.
pub(crate) fn arn(resource: Resource, name: &str) -> Result<Arn, Refusal> {
    let text = format!("arn:aws:states:us-east-1:123456789012:{}:{name}", resource.label());
    Arn::parse(&text, resource).ok_or_else(|| Refusal::new("InvalidName", format!("{name:?} is not a valid name")))
}

async fn keep_time(inner: Weak<Inner>, mut next_timer: watch::Receiver<Option<Instant>>) {
    loop {
        let next = *next_timer.borrow_and_update();
        // Both branches only wait.
        tokio::select! {
            biased;
            _ = next_timer.changed() => {}
            () = sleep_until_some(next) => {}
        }
        let Some(inner) = inner.upgrade() else { return };
        StandIn(inner).with(|_, _| ());
    }
}

impl Service for StandIn {
    fn poll<'a>(&'a self, activity: &'a Arn, worker: &'a str) -> Call<'a, Option<Task>> {
        Box::pin(async move { Ok(self.with(|model, now| model.poll(now, activity, worker))?.await.ok()) })
    }

    fn heartbeat<'a>(&'a self, _: &'a str, token: &'a TaskToken) -> Call<'a, ()> {
        Box::pin(async move { Ok(self.with(|model, now| model.heartbeat(now, token.as_str()))?) })
    }

    fn report<'a>(&'a self, _: &'a str, token: &'a TaskToken, report: &'a Report) -> Call<'a, ()> {
        Box::pin(async move { Ok(self.with(|model, now| model.report(now, token.as_str(), report))?) })
    }

    fn start_execution<'a>(&'a self, machine: &'a Arn, name: Option<&'a str>, input: &'a str) -> Call<'a, ()> {
        Box::pin(async move { Ok(self.with(|model, now| model.start(now, machine, name, input.into())).map(drop)?) })
    }

    fn has_running_execution<'a>(&'a self, machine: &'a Arn) -> Call<'a, bool> {
        Box::pin(async move { Ok(self.with(|model, _| model.has_running_execution(machine))?) })
    }
}
