//! A worker's surroundings for tests of jobs: a machine for them, and the events of their ends.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::cost::billed;
use super::rig::{Rig, secs};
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
    /// The execution whose task started it.
    pub(super) parent: usize,
    pub(super) began: Instant,
    pub(super) ended: Option<(Instant, Ending)>,
}

pub(super) fn failed(error: &str) -> Ending {
    Ending::Failed { error: error.to_owned(), cause: "why".to_owned() }
}

impl JobRig {
    /// Its state retries no error of a job's own.
    pub(super) fn new() -> Self {
        let retry = json!([names::requeue_rule(), {"ErrorEquals": ["States.Timeout", names::SHUTDOWN, names::DEADLINE_EXCEEDED], "BackoffRate": 1, "MaxAttempts": 9}]);
        Self::with_state(json!({"HeartbeatSeconds": 600, "TimeoutSeconds": 7_200, "Retry": retry}))
    }

    /// With the state that we ship for jobs.
    pub(super) fn shipped() -> Self {
        let shipped: Value = serde_json::from_str(include_str!("../../statemachines/job.asl.json")).unwrap();
        Self::with_state(shipped["States"]["Work"].clone())
    }

    fn with_state(state: Value) -> Self {
        let rig = Rig::with_state(state);
        let wait = json!({"Type": "Wait", "SecondsPath": "$.seconds", "End": true});
        let definition = json!({"StartAt": "Job", "States": {"Job": wait}});
        let machine = rig.stack.stand_in.add_definition("job", &definition.to_string()).unwrap();
        Self { rig: Arc::new(rig), machine }
    }

    /// A tick a minute, and a wake-up a second after each job's end. Returns what Lambda would bill for each.
    pub(super) async fn deployed_for(&self, worker: &Builder, seconds: u32, has_events: bool) -> Vec<Duration> {
        let mut invocations = JoinSet::new();
        let mut told = BTreeSet::new();
        for second in 0..seconds {
            if second % 60 == 0 {
                invocations.spawn(billed(self.rig.clone(), worker.clone(), json!({}), Duration::ZERO));
            }
            for event in self.new_events(&mut told).into_iter().filter(|_| has_events) {
                invocations.spawn(billed(self.rig.clone(), worker.clone(), event, secs(1)));
            }
            sleep(secs(1)).await;
        }
        invocations.join_all().await
    }

    /// For this long, each job that `is_doomed` fails with this error within a second.
    pub(super) async fn fail_jobs(&self, seconds: u32, error: &str, is_doomed: impl Fn(&JobRun) -> bool) {
        for _ in 0..seconds {
            sleep(secs(1)).await;
            for job in self.jobs().iter().filter(|job| job.ended.is_none() && is_doomed(job)) {
                self.end(job.id, failed(error));
            }
        }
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
        let items = self.rig.stack.stand_in.with(|model, _| model.table.by_id.clone());
        items.into_iter().map(|(id, item)| (id, Value::Object(item).to_string())).collect()
    }
}
