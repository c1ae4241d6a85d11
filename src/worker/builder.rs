//! Putting a worker together.

use std::fmt;
use std::future::Future;
use std::time::Duration;

use aws_config::SdkConfig;
use serde::de::DeserializeOwned;

use crate::config::{self, Config, PollMode, Settings};
use crate::handler::{Context, Failure, Handler, Output};
use crate::invocation::Plan;
use crate::model::Error;
use crate::worker::Worker;

/// Collects a worker's handlers and settings. [`build`](Self::build) checks them together.
///
/// Each setter stands for one `WORKER_*` variable and overrides it.
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    pub(crate) settings: Settings,
    pub(crate) default_handler: Option<Handler>,
    /// By the activity's name or ARN.
    pub(crate) handlers: Vec<(String, Handler)>,
    /// Only the binary runs commands.
    pub(crate) command_handler: Option<CommandHandler>,
    sdk: Option<SdkConfig>,
}

/// Makes the handler for a command line, or says what is wrong with it.
type CommandHandler = fn(&str) -> Result<Handler, String>;

impl Builder {
    /// The handler for every activity that has none of its own.
    ///
    /// A handler is an async function from an input and a [`Context`] to an output or a
    /// [`Failure`]. It runs on the Tokio runtime that the worker is started from. Handlers share
    /// state the way closures do:
    ///
    /// ```
    /// use std::sync::Arc;
    /// use std::sync::atomic::{AtomicU64, Ordering};
    /// use sfn_activity_worker::{Context, Failure, Worker};
    ///
    /// async fn add(total: Arc<AtomicU64>, amount: u64, _: Context) -> Result<u64, Failure> {
    ///     Ok(total.fetch_add(amount, Ordering::Relaxed) + amount)
    /// }
    ///
    /// let total = Arc::new(AtomicU64::new(0));
    /// let builder = Worker::from_env().handler(move |amount, context| add(total.clone(), amount, context));
    /// ```
    pub fn handler<F, Fut, I, O>(mut self, handler: F) -> Self
    where
        F: Fn(I, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, Failure>> + Send + 'static,
        I: DeserializeOwned,
        O: Output,
    {
        self.default_handler = Some(Handler::typed(handler));
        self
    }

    /// The handler for one activity, given by its name or its ARN.
    pub fn handler_for<F, Fut, I, O>(mut self, activity: impl Into<String>, handler: F) -> Self
    where
        F: Fn(I, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, Failure>> + Send + 'static,
        I: DeserializeOwned,
        O: Output,
    {
        self.handlers.push((activity.into(), Handler::typed(handler)));
        self
    }

    /// Your own credentials, endpoint or HTTP client, in place of the SDK's defaults.
    ///
    /// The region still comes from each ARN. Retries and every timeout but the one for connecting
    /// are the worker's, because the SDK's would hang up on polls. An HTTP client given here should
    /// not be one that handlers use too: its connections would stall when a handler blocks.
    pub fn sdk_config(mut self, sdk: SdkConfig) -> Self {
        self.sdk = Some(sdk);
        self
    }

    /// `WORKER_ACTIVITY_ARN`: one ARN, or several with commas. Required.
    pub fn activity_arn(self, arns: impl Into<String>) -> Self {
        self.set(config::ACTIVITY_ARN, arns.into())
    }

    /// `WORKER_RELEASE_ARN`: a release machine for each activity, in the same order, with commas.
    pub fn release_arn(self, arns: impl Into<String>) -> Self {
        self.set(config::RELEASE_ARN, arns.into())
    }

    /// `WORKER_CONCURRENCY`: tasks in hand at once, per activity. 64 by default.
    pub fn concurrency(self, tasks: usize) -> Self {
        self.set(config::CONCURRENCY, tasks)
    }

    /// `WORKER_MIN_POLLERS`: the polls kept open per activity. 1 by default.
    pub fn min_pollers(self, polls: usize) -> Self {
        self.set(config::MIN_POLLERS, polls)
    }

    /// `WORKER_MAX_POLLERS`: the polls that a backlog may open per activity. 16 by default, or the
    /// minimum if that is higher.
    pub fn max_pollers(self, polls: usize) -> Self {
        self.set(config::MAX_POLLERS, polls)
    }

    /// `WORKER_POLL_MODE`: how open polls end. By default release if there is a release machine,
    /// and otherwise wait.
    pub fn poll_mode(self, mode: PollMode) -> Self {
        self.set(config::POLL_MODE, mode)
    }

    /// `WORKER_POLL_SECONDS`: how long without a task makes the worker idle. 5 by default.
    pub fn poll_time(self, time: Duration) -> Self {
        self.set(config::POLL_SECONDS, time.as_secs_f64())
    }

    /// `WORKER_TASK_SECONDS`: the time that every task is guaranteed. 30 by default.
    pub fn task_time(self, time: Duration) -> Self {
        self.set(config::TASK_SECONDS, time.as_secs_f64())
    }

    /// `WORKER_RESERVE_SECONDS`: the time kept before the deadline for reports. 5 by default, and at least 1.
    pub fn reserve_time(self, time: Duration) -> Self {
        self.set(config::RESERVE_SECONDS, time.as_secs_f64())
    }

    /// `WORKER_HEARTBEAT_SECONDS`: the time between a task's heartbeats. 10 by default; zero sends none.
    pub fn heartbeat_interval(self, interval: Duration) -> Self {
        self.set(config::HEARTBEAT_SECONDS, interval.as_secs_f64())
    }

    /// `WORKER_NAME`: the worker's name in execution histories, cut to 80 bytes. By default the
    /// function's name and the request id, or the host's name and the process id.
    pub fn name(self, name: impl Into<String>) -> Self {
        self.set(config::NAME, name.into())
    }

    /// `WORKER_TASKS_PER_SECOND`: handler starts per second, per activity, evenly spaced. It may be
    /// a fraction. No limit by default.
    pub fn tasks_per_second(self, rate: f64) -> Self {
        self.set(config::TASKS_PER_SECOND, rate)
    }

    /// `WORKER_WATCH_ARNS`: state machines, with commas. While none has a running execution, an
    /// invocation doesn't poll.
    pub fn watch_arns(self, arns: impl Into<String>) -> Self {
        self.set(config::WATCH_ARNS, arns.into())
    }

    /// `WORKER_WAKE_GATE_ARN`: the state machine that lets one of a burst of wake-ups through.
    pub fn wake_gate_arn(self, arn: impl Into<String>) -> Self {
        self.set(config::WAKE_GATE_ARN, arn.into())
    }

    /// `WORKER_METRICS_NAMESPACE`: `SfnActivityWorker` by default; `off` writes no metrics.
    pub fn metrics_namespace(self, namespace: impl Into<String>) -> Self {
        self.set(config::METRICS_NAMESPACE, namespace.into())
    }

    /// Checks the settings and handlers together.
    ///
    /// # Errors
    ///
    /// One error that names each bad setting, its value and the fix.
    pub fn build(mut self) -> Result<Worker, Error> {
        let sdk = self.sdk.take();
        Ok(Worker::new(self.plan()?, sdk))
    }

    pub(crate) fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.insert(name.to_owned(), value.to_string());
        self
    }

    /// Gives a setting another default.
    #[cfg(feature = "stand-in")]
    pub(crate) fn or_set(self, name: &str, value: impl ToString) -> Self {
        let is_set = self.settings.get(name).is_some_and(|text| !text.trim().is_empty());
        if is_set { self } else { self.set(name, value) }
    }

    pub(crate) fn plan(mut self) -> Result<Plan, Error> {
        let (mut config, mut problems) = Config::read(&self.settings);
        if let Some(command) = &config.command {
            let name = config::COMMAND;
            match self.command_handler.map(|make| make(command)) {
                Some(Ok(handler)) => self.default_handler = Some(handler),
                Some(Err(fix)) => problems.push(format!("{name} is {command:?}: {fix}")),
                None => config.warnings.push(format!("{name} is ignored: this program has handlers of its own")),
            }
        }
        let mut handlers = Vec::new();
        for activity in &config.activities {
            let own = self.handlers.iter().rfind(|(key, _)| activity.is_called(key)).map(|(_, handler)| handler);
            match own.or(self.default_handler.as_ref()) {
                Some(handler) => handlers.push(handler.clone()),
                None => problems.push(format!(
                    "{activity} has no handler: call handler(…) or handler_for({:?}, …)",
                    activity.name()
                )),
            }
        }
        config::refuse(&problems)?;
        for (key, _) in &self.handlers {
            if !config.activities.iter().any(|activity| activity.is_called(key)) {
                config
                    .warnings
                    .push(format!("the handler for {key:?} is unused: {} doesn't list it", config::ACTIVITY_ARN));
            }
        }
        if cfg!(panic = "abort") {
            config.warnings.push(
                "this build aborts on a panic, which would end every task in hand. Set \
                 panic = \"unwind\" under [profile.release] in Cargo.toml"
                    .to_owned(),
            );
        }
        Ok(Plan { config, handlers, gate: Default::default() })
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
