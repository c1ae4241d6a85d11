//! The stand-in as a test kit for users' handlers.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::config::{PollMode, names};
use crate::drain::Host;
use crate::invocation::Plan;
use crate::lease::Clock;
use crate::model::{Arn, Error, ErrorKind, Resource, Stop, Summary, deadline_after};
use crate::stand_in::execution::Ending;
use crate::stand_in::refusal::Refusal;
use crate::stand_in::{StandIn, arn};
use crate::worker::{Activity, Builder, Callbacks};

/// A worker wired to an in-memory Step Functions, in which each activity has a state machine of one
/// Task with no timeouts and no `Retry`.
///
/// Everything runs on the test's own runtime, so `#[tokio::test(start_paused = true)]` makes long
/// handlers and deadlines pass at once.
pub struct TestKit {
    stand_in: StandIn,
    plan: Plan,
    /// One for each activity.
    machines: Vec<Arn>,
    clock: Clock,
}

/// An execution that a [`TestKit`] has started.
#[derive(Clone)]
pub struct Execution {
    stand_in: StandIn,
    id: usize,
}

/// Where an execution stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// Its task is queued, in hand or deferred.
    Running,
    /// Its task succeeded with this output.
    Succeeded(Value),
    /// Its task failed.
    #[non_exhaustive]
    Failed {
        /// The name that `Retry` and `Catch` would match.
        error: String,
        /// What happened, in words.
        cause: String,
    },
    /// It was stopped.
    Stopped,
}

impl TestKit {
    /// Takes the builder that your `main` uses. It needs no ARN: activities are made for its
    /// handlers. The kit sets release mode and, unless you set one, an idle bound of 10 ms.
    ///
    /// # Errors
    ///
    /// Those of [`Builder::build`].
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime.
    pub fn new(mut builder: Builder) -> Result<Self, Error> {
        builder = builder.watch_arns("").wake_gate_arn("").or_set(names::POLL_SECONDS, 0.01);
        if builder.config().0.activities.is_empty() && !builder.is_set(names::ACTIVITIES) {
            let own = builder.activities.iter().map(|activity| activity.given.activity.as_str());
            let has_default = builder.default_handler.is_some() || own.len() == 0;
            let mut arns = Vec::new();
            for name in has_default.then_some("test").into_iter().chain(own) {
                let arn = Arn::parse(name, Resource::Activity).map_or_else(|| arn(Resource::Activity, name), Ok);
                arns.extend(Some(arn.map_err(refused)?.to_string()).filter(|arn| !arns.contains(arn)));
            }
            builder = builder.or_set(names::ACTIVITY_ARN, arns.join(","));
        }
        let (stand_in, mut machines) = (StandIn::new(), Vec::new());
        builder = builder.release_arn("");
        for (index, spec) in builder.config().0.activities.iter().enumerate() {
            machines.push(stand_in.add_machine(&format!("test-{index}"), &spec.arn, json!({})).map_err(refused)?);
            let release = stand_in.add_release_machine(&format!("release-{index}"), &spec.arn).map_err(refused)?;
            let activity = Activity::new(spec.arn.as_str()).release_arn(release.as_str());
            builder = builder.activity(activity.poll_mode(PollMode::Release));
        }
        Ok(Self {
            stand_in,
            plan: builder.plan()?,
            machines,
            clock: Clock::Simulated(Clock::System.now(), Instant::now()),
        })
    }

    /// Starts an execution with this input, runs one invocation, and returns how the execution
    /// ended. The invocation's timeout is the template's 300 s, or longer if the task time needs that.
    ///
    /// # Errors
    ///
    /// Whatever would fail the invocation.
    ///
    /// # Panics
    ///
    /// As [`start`](Self::start) does.
    pub async fn run(&self, input: impl Serialize) -> Result<Outcome, Error> {
        let execution = self.start(input);
        let config = &self.plan.config;
        let task_time = config.activities.iter().map(|spec| spec.task_time).max().unwrap_or_default();
        let timeout = (task_time + config.reserve + Duration::from_secs(100)).max(Duration::from_secs(300));
        self.invoke(json!({}), timeout).await?;
        Ok(execution.outcome())
    }

    /// Queues a task on the first activity: that of the default handler, if there is one.
    ///
    /// # Panics
    ///
    /// If the input is not JSON of at most 262,144 bytes.
    pub fn start(&self, input: impl Serialize) -> Execution {
        self.start_on(self.plan.config.activities[0].arn.as_str(), input)
    }

    /// Queues a task on the activity with this name or ARN.
    ///
    /// # Panics
    ///
    /// If the worker has no such activity, or the input is not JSON of at most 262,144 bytes.
    pub fn start_on(&self, activity: &str, input: impl Serialize) -> Execution {
        let index = self.plan.config.activities.iter().position(|spec| spec.is_called(activity));
        let machine = &self.machines[index.unwrap_or_else(|| panic!("the worker has no activity {activity:?}"))];
        let input = serde_json::to_string(&input).unwrap_or_else(|error| panic!("the input is not JSON: {error}"));
        let started = self.stand_in.with(|model, now| model.start(now, machine, None, input.into()));
        let id = started.unwrap_or_else(|refusal| panic!("{}", refusal.message));
        Execution { stand_in: self.stand_in.clone(), id }
    }

    /// Answers the tasks that a handler has deferred.
    pub fn callbacks(&self) -> Callbacks {
        Callbacks::with_service(Arc::new(self.stand_in.clone()), self.plan.config.activities[0].arn.region())
    }

    /// Runs one invocation with this event and timeout.
    ///
    /// Several may run at once, as ticks and wake-ups do in Lambda. Each then keeps the limits by
    /// itself, unless the builder names a [table](Builder::table), which the kit holds in memory.
    ///
    /// # Errors
    ///
    /// Whatever would fail the invocation.
    pub async fn invoke(&self, event: Value, timeout: Duration) -> Result<Summary, Error> {
        let host = Host {
            service: Arc::new(self.stand_in.clone()),
            table: self.plan.config.table.as_ref().map(|_| Arc::new(self.stand_in.clone()) as _),
            clock: self.clock,
            backends: Default::default(),
            invocation: None,
            handler_runtime: Handle::current(),
            id: "test-kit".to_owned(),
            deadline: Some(deadline_after(Instant::now(), timeout)),
            stop: Stop::default(),
            metrics: Arc::new(|_| ()),
        };
        self.plan.invoke(&host, &event.to_string()).await
    }
}

fn refused(refusal: Refusal) -> Error {
    Error::new(ErrorKind::InvalidSettings, refusal.message)
}

impl Execution {
    /// Where the execution stands now.
    ///
    /// # Panics
    ///
    /// If the output is nested too deeply for a [`Value`].
    pub fn outcome(&self) -> Outcome {
        match self.stand_in.with(|model, _| model.executions[self.id].ending().cloned()) {
            None => Outcome::Running,
            Some(Ending::Succeeded { output }) => {
                Outcome::Succeeded(serde_json::from_str(&output).expect("the output should fit a Value"))
            }
            Some(Ending::Failed { error, cause }) => Outcome::Failed { error, cause },
            Some(Ending::Aborted | Ending::TimedOut) => Outcome::Stopped,
        }
    }

    /// Stops the execution, as StopExecution would. The worker learns of it at its next heartbeat.
    pub fn stop(&self) {
        self.stand_in.with(|model, now| model.stop(now, self.id));
    }
}

impl Outcome {
    /// The error's name, if the task failed.
    pub fn error(&self) -> Option<&str> {
        match self {
            Self::Failed { error, .. } => Some(error),
            _ => None,
        }
    }
}

impl fmt::Debug for TestKit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TestKit").field(&self.plan.config).finish()
    }
}

impl fmt::Debug for Execution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Execution").field(&self.id).finish()
    }
}
