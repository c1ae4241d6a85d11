//! A worker's surroundings for tests of jobs: a machine for them, and the events of their ends.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::rig::Rig;
use crate::handler::names;
use crate::jobs::Index;
use crate::lease::{Millis, stored};
use crate::model::Arn;
use crate::stand_in::execution::{Ending, Stage};
use crate::worker::Builder;

pub(super) struct JobRig {
    pub(super) rig: Arc<Rig>,
    /// Each job waits for its input's `seconds`, and gives that input back.
    pub(super) machine: Arn,
}

pub(super) struct JobRun {
    pub(super) id: usize,
    pub(super) name: String,
    /// The execution whose task started it.
    pub(super) parent: usize,
    pub(super) began: Instant,
    pub(super) ended: Option<(Instant, Ending)>,
}

impl JobRig {
    pub(super) fn new() -> Self {
        Self::with_timeout(7_200)
    }

    /// That of the state whose tasks start the jobs.
    pub(super) fn with_timeout(seconds: u32) -> Self {
        let retry = json!([names::requeue_rule(), {"ErrorEquals": ["States.Timeout", names::SHUTDOWN, names::DEADLINE_EXCEEDED], "BackoffRate": 1, "MaxAttempts": 9}]);
        let rig = Rig::with_state(json!({"HeartbeatSeconds": 600, "TimeoutSeconds": seconds, "Retry": retry}));
        let wait = json!({"Type": "Wait", "SecondsPath": "$.seconds", "End": true});
        let definition = json!({"StartAt": "Job", "TimeoutSeconds": 7_000, "States": {"Job": wait}});
        let machine = rig.stack.stand_in.add_definition("job", &definition.to_string()).unwrap();
        Self { rig: Arc::new(rig), machine }
    }

    /// The recommended set-up, with the machine as its handler.
    pub(super) fn worker(&self, limit: usize) -> Builder {
        let mut worker = self.rig.worker().watch_arns(self.rig.stack.machine.as_str());
        worker.default_handler = None;
        worker.state_machine(self.machine.as_str()).table("limits").concurrency(limit).requeue(true)
    }

    pub(super) fn start(&self, seconds: u32) -> usize {
        let parent = self.rig.stack.stand_in.with(|model, _| model.executions.len());
        self.rig.start(json!({"parent": parent, "seconds": seconds}))
    }

    pub(super) fn has_own_output(&self, parent: usize) -> bool {
        let Some(Ending::Succeeded { output }) = self.rig.ending(parent) else { return false };
        serde_json::from_str::<Value>(&output).unwrap()["parent"] == parent
    }

    pub(super) fn jobs(&self) -> Vec<JobRun> {
        self.rig.stack.stand_in.with(|model, _| {
            let jobs = model.executions.iter().enumerate().filter(|(_, it)| it.machine.arn == self.machine);
            let run = |(id, job): (usize, &crate::stand_in::execution::Execution)| JobRun {
                id,
                name: job.arn.rsplit(':').next().unwrap().to_owned(),
                parent: serde_json::from_str::<Value>(&job.input).unwrap()["parent"].as_u64().unwrap() as usize,
                began: job.began,
                ended: match &job.stage {
                    Stage::Ended { at, ending } => Some((*at, ending.clone())),
                    _ => None,
                },
            };
            jobs.map(run).collect()
        })
    }

    pub(super) fn end(&self, execution: usize, ending: Ending) {
        self.rig.stack.stand_in.with(|model, now| model.executions[execution].end(now, ending));
    }

    /// What the deployments' rule sends for each job that has ended and is not among those `told`.
    pub(super) fn new_events(&self, told: &mut BTreeSet<usize>) -> Vec<Value> {
        self.rig.stack.stand_in.with(|model, _| {
            let jobs = model.executions.iter().enumerate();
            let ended =
                jobs.filter(|(id, it)| it.ending().is_some() && it.machine.arn == self.machine && told.insert(*id));
            ended.map(|(_, job)| self.end_event(job.arn.rsplit(':').next().unwrap())).collect()
        })
    }

    pub(super) fn end_event(&self, name: &str) -> Value {
        json!({"source": "aws.states", "detail": {"stateMachineArn": self.machine.as_str(), "name": name}})
    }

    /// When each job that has a slot took it.
    pub(super) fn slots(&self) -> BTreeMap<String, Millis> {
        let item = self.rig.stack.stand_in.with(|model, _| model.table.get(&Index::id(&self.rig.stack.activity)));
        stored::read::<Index>(item).unwrap().jobs
    }

    /// Each item of the table as JSON, by its id.
    pub(super) fn items(&self) -> BTreeMap<String, String> {
        let items = self.rig.stack.stand_in.with(|model, _| model.table.0.clone());
        items.into_iter().map(|(id, item)| (id, Value::Object(item).to_string())).collect()
    }
}
