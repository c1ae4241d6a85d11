//! A worker's surroundings for one test.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

use super::network::Network;
use crate::cli::local::Stack;
use crate::handlers::echo;
use crate::invocation::Invocation;
use crate::model::{Arn, Error, Stop, Summary};
use crate::stand_in::execution::{Ending, Step};
use crate::worker::{Builder, Worker};

pub(super) const ALWAYS: usize = usize::MAX;

pub(super) fn secs(seconds: impl Into<f64>) -> Duration {
    Duration::from_secs_f64(seconds.into())
}

#[track_caller]
pub(super) fn assert_about(took: Duration, seconds: impl Into<f64>) {
    let seconds = seconds.into();
    assert!((took.as_secs_f64() - seconds).abs() < 0.5, "took {took:?}, not about {seconds} s");
}

#[track_caller]
pub(super) fn assert_mentions(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}

pub(super) struct Rig {
    pub(super) stack: Stack,
    pub(super) network: Arc<Network>,
    pub(super) stop: Stop,
    pub(super) began: Instant,
    /// Each line of metrics, and when it was written.
    pub(super) metrics: Arc<Mutex<Vec<(Instant, String)>>>,
}

impl Rig {
    /// The machine's Task has `HeartbeatSeconds` and no `Retry`, so a stranded task shows.
    pub(super) fn new() -> Self {
        Self::with_state(json!({"HeartbeatSeconds": 30}))
    }

    pub(super) fn with_state(state: Value) -> Self {
        let stack = Stack::new(state).unwrap();
        let network = Network::new(stack.stand_in.clone(), Duration::from_millis(20));
        Self { stack, network, stop: Stop::default(), began: Instant::now(), metrics: Arc::default() }
    }

    /// Release mode, and the `echo` handler.
    pub(super) fn worker(&self) -> Builder {
        let mut builder = Worker::builder();
        builder.default_handler = Some(echo::handler());
        builder.activity_arn(self.stack.activity.as_str()).release_arn(self.stack.release.as_str())
    }

    pub(super) fn start(&self, input: impl ToString) -> usize {
        self.stack.start(input.to_string().into()).unwrap()
    }

    pub(super) fn start_many(&self, count: usize, input: &Value) -> Vec<usize> {
        (0..count).map(|_| self.start(input)).collect()
    }

    pub(super) async fn start_after(&self, seconds: impl Into<f64>, input: Value) -> usize {
        sleep(secs(seconds)).await;
        self.start(input)
    }

    pub(super) async fn invoke(&self, worker: Builder) -> Result<Summary, Error> {
        self.invoke_with(worker, json!({}), Some(secs(300))).await
    }

    pub(super) async fn invoke_with(
        &self,
        worker: Builder,
        event: Value,
        timeout: Option<Duration>,
    ) -> Result<Summary, Error> {
        self.invocation(timeout).run(&worker.plan()?, &event).await
    }

    pub(super) fn invocation(&self, timeout: Option<Duration>) -> Invocation {
        let metrics = self.metrics.clone();
        Invocation {
            service: self.network.clone(),
            handler_runtime: Handle::current(),
            id: "rig".to_owned(),
            deadline: timeout.map(|timeout| Instant::now() + timeout),
            stop: self.stop.clone(),
            metrics: Arc::new(move |line| metrics.lock().unwrap().push((Instant::now(), line.to_owned()))),
        }
    }

    /// The worker as the template deploys it: it watches the machine, and has a wake gate.
    pub(super) fn watching_worker(&self) -> Builder {
        self.worker().watch_arns(self.stack.machine.as_str()).wake_gate_arn(self.gate().as_str())
    }

    pub(super) fn gate(&self) -> Arn {
        self.stack.stand_in.add_definition("gate", include_str!("../../statemachines/gate.asl.json")).unwrap()
    }

    /// What the template's rule sends for an execution that starts now. The test began in 1970.
    pub(super) fn wake_event(&self) -> Value {
        let time =
            crate::model::timestamp::format(std::time::UNIX_EPOCH + Duration::from_secs(self.elapsed().as_secs()));
        json!({"source": "aws.states", "time": time})
    }

    pub(super) fn ending(&self, id: usize) -> Option<Ending> {
        self.stack.stand_in.with(|model, _| model.executions[id].ending().cloned())
    }

    #[track_caller]
    pub(super) fn output(&self, id: usize) -> String {
        match self.ending(id) {
            Some(Ending::Succeeded { output }) => output,
            other => panic!("expected a success, not {other:?}"),
        }
    }

    /// The error's name and the cause.
    #[track_caller]
    pub(super) fn failure(&self, id: usize) -> (String, String) {
        match self.ending(id) {
            Some(Ending::Failed { error, cause }) => (error, cause),
            other => panic!("expected a failure, not {other:?}"),
        }
    }

    /// When the task was last given to a poll, from the start of the test.
    pub(super) fn picked_up(&self, id: usize) -> Option<Duration> {
        let history = self.stack.stand_in.with(|model, _| model.executions[id].history.clone());
        history.iter().rfind(|(_, step)| matches!(step, Step::Started { .. })).map(|(at, _)| *at - self.began)
    }

    /// The polls that the service holds, whether or not their clients have left.
    pub(super) fn open_polls(&self) -> usize {
        self.stack.stand_in.with(|model, _| model.activities.values().map(|queue| queue.polls.len()).sum())
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }
}
