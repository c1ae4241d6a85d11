//! Putting a worker together.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use aws_config::SdkConfig;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::setters::activity_setters;
use super::{Activity, Limit, Worker, settings_machine};
use crate::builtin::layers::BoxLayer;
use crate::config::{self, Settings, refuse, settings};
use crate::handler::{
    Context, Failure, Handler, NamedError, Output, register_error_type, typed_batch_handler, typed_handler,
};
use crate::invocation::ReplyHook;
use crate::model::Error;
use crate::task::Hooks;
use crate::telemetry::inside_lambda;

/// Collects a worker's handlers and settings. [`build`](Self::build) checks them and returns the [`Worker`].
///
/// Get a builder from [`Worker::from_env`] or [`Worker::builder`]. Each setter names the `WORKER_*` environment
/// variable that it stands for, and takes precedence over that variable.
///
/// ```
/// use std::time::Duration;
/// use serde_json::json;
/// use sfn_activity_worker::testing::{Outcome, TestKit};
/// use sfn_activity_worker::{Context, Failure, Worker};
///
/// async fn render(pages: u64, _: Context) -> Result<String, Failure> {
///     tokio::time::sleep(Duration::from_secs(pages)).await; // Each page takes a second.
///     Ok(format!("{pages} pages"))
/// }
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// // Run at most three tasks at once, and cancel any that takes over 20 seconds.
/// let builder = Worker::builder().handler(render).concurrency(3).task_timeout(Duration::from_secs(20));
///
/// // Your `main` would call `builder.build()`. A test gives the builder to the test kit instead.
/// let kit = TestKit::new(builder)?;
/// assert_eq!(kit.run(5).await?, Outcome::Succeeded(json!("5 pages")));
/// assert_eq!(kit.run(60).await?.error(), Some("Worker.DeadlineExceeded"));
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    /// What the environment or a deployment has set.
    pub(crate) variables: Settings,
    /// What the setters have, which comes first.
    pub(super) in_code: Settings,
    /// It runs in Lambda, or stands for a function there.
    pub(crate) has_lambdas_limits: bool,
    pub(crate) default_handler: Option<Arc<dyn Handler>>,
    /// It is the binary's, which can answer with `echo` when nothing else is set.
    pub(crate) has_echo: bool,
    pub(crate) activities: Vec<Activity>,
    pub(crate) layers: Vec<BoxLayer>,
    pub(super) hooks: Hooks,
    pub(super) before_reply: Vec<ReplyHook>,
    pub(crate) sdk: Option<SdkConfig>,
}

impl Worker {
    /// Returns a builder that starts with the settings in the `WORKER_*` environment variables.
    pub fn from_env() -> Builder {
        Builder { variables: config::from_env(), has_lambdas_limits: inside_lambda(), ..Builder::default() }
    }

    /// Returns a builder that starts with the default settings, and ignores the `WORKER_*` environment variables.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// Sets the handler for every activity that has none of its own.
    ///
    /// A handler is an async function that takes a task's input and a [`Context`], and returns an output or a
    /// [`Failure`]. The worker converts the input from JSON and the output to JSON. Handlers run on the Tokio runtime
    /// that you start the worker from.
    ///
    /// To return another error type, wrap the function in [`handler_fn`](crate::handler_fn). To borrow shared state,
    /// such as a client, use [`State`](crate::State).
    pub fn handler<F, Fut, I, O>(mut self, handler: F) -> Self
    where
        F: Fn(I, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, Failure>> + Send + 'static,
        I: DeserializeOwned,
        O: Output,
    {
        self.default_handler = Some(typed_handler(handler));
        self
    }

    /// Like [`handler`](Self::handler), but each call gets up to [`batch_size`](Self::batch_size) tasks.
    ///
    /// The handler returns one result for each task, in the same order, or one failure for them all. If a task's input
    /// can't be deserialized, that task alone fails, and the handler doesn't see it.
    ///
    /// ```
    /// use sfn_activity_worker::{Context, Failure, Worker};
    ///
    /// async fn insert(rows: Vec<(String, Context)>) -> Result<Vec<Result<usize, Failure>>, Failure> {
    ///     Ok(rows.iter().map(|(row, _)| Ok(row.len())).collect())
    /// }
    ///
    /// let builder = Worker::from_env().batch_handler(insert).batch_size(50);
    /// ```
    pub fn batch_handler<F, Fut, I, O>(mut self, handler: F) -> Self
    where
        F: Fn(Vec<(I, Context)>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Vec<Result<O, Failure>>, Failure>> + Send + 'static,
        I: DeserializeOwned,
        O: Output,
    {
        self.default_handler = Some(typed_batch_handler(handler));
        self
    }

    /// Sets the handler for the activity with this name or ARN.
    pub fn handler_for<F, Fut, I, O>(self, activity: impl Into<String>, handler: F) -> Self
    where
        F: Fn(I, Context) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, Failure>> + Send + 'static,
        I: DeserializeOwned,
        O: Output,
    {
        let mut activity = Activity::new(activity).handler(handler);
        // Only the settings decide what is served.
        activity.given.arn = None;
        self.activity(activity)
    }

    /// Gives one activity its own handler and settings.
    pub fn activity(mut self, activity: Activity) -> Self {
        self.activities.push(activity);
        self
    }

    /// Registers a [`NamedError`] type, so that the worker recognises it inside other errors.
    ///
    /// The error then keeps its name and its retry behaviour when it passes through `?` or anyhow, or is the source of
    /// another error. You don't need to register a type that a handler returns directly. The registration applies to
    /// the whole process.
    pub fn error_type<E: NamedError + 'static>(self) -> Self {
        register_error_type::<E>();
        self
    }

    /// Adds a named limit to `WORKER_LIMITS`. All activities that [name it](Self::limit) share that one limit.
    ///
    /// ```
    /// use sfn_activity_worker::{Activity, Limit, Worker};
    ///
    /// let builder = Worker::from_env()
    ///     .named_limit("payments", Limit::new().concurrency(3).tasks_per_second(5.0))
    ///     .activity(Activity::new("checkout").limit("payments").weight(10))
    ///     .activity(Activity::new("backfill").limit("payments"))
    ///     .requeue(true);
    /// ```
    pub fn named_limit(self, name: impl Into<String>, limit: Limit) -> Self {
        let earlier = self.in_code.get(settings::LIMITS.variable()).map(|text| text.trim()).filter(|it| !it.is_empty());
        // What `limits_json` has set wrongly stays, so that `build` can say so.
        let Ok(mut limits) = serde_json::from_str::<Map<_, _>>(earlier.unwrap_or("{}")) else { return self };
        limits.insert(name.into(), limit.into_json());
        self.limits_json(Value::Object(limits).to_string())
    }

    /// `WORKER_ACTIVITIES`: a JSON list of activities, each with its own settings.
    pub fn activities_json(self, list: impl Into<String>) -> Self {
        self.set(settings::ACTIVITIES, list.into())
    }

    /// `WORKER_LIMITS`: all [named limits](Self::named_limit) as one JSON object, such as
    /// `{"payments": {"concurrency": 3}}`.
    pub fn limits_json(self, limits: impl Into<String>) -> Self {
        self.set(settings::LIMITS, limits.into())
    }

    /// Uses your own credentials, endpoint or HTTP client in place of the AWS SDK's defaults.
    ///
    /// The region still comes from each ARN. The worker also keeps its own retries and timeouts, except for the connect
    /// timeout, because the SDK's would cut long polls short. If you give an HTTP client here, don't use it in handlers
    /// too, since its connections would stall whenever a handler blocks.
    pub fn sdk_config(mut self, sdk: SdkConfig) -> Self {
        self.sdk = Some(sdk);
        self
    }

    /// `WORKER_ACTIVITY_ARN`: the ARN of the activity to serve, or a comma-separated list of ARNs.
    pub fn activity_arn(self, arns: impl Into<String>) -> Self {
        self.set(settings::ACTIVITY_ARN, arns.into())
    }

    /// `WORKER_RELEASE_ARN`: the ARN of the release state machine, which ends an open poll early by sending the
    /// activity a no-op task. For several activities, give a comma-separated list with one ARN for each, in the same
    /// order.
    pub fn release_arn(self, arns: impl Into<String>) -> Self {
        self.set(settings::RELEASE_ARN, arns.into())
    }

    activity_setters!();

    /// `WORKER_RESERVE_SECONDS`: how much time the worker keeps at the end of an invocation for reporting results. The
    /// default is 5 seconds, and the minimum is 1.
    pub fn reserve_time(self, time: Duration) -> Self {
        self.set(settings::RESERVE_SECONDS, time.as_secs_f64())
    }

    /// `WORKER_NAME`: the worker's name in execution histories, cut to 80 bytes. The default is the function's name and
    /// the request id in Lambda, and the host's name and the process id elsewhere.
    pub fn name(self, name: impl Into<String>) -> Self {
        self.set(settings::NAME, name.into())
    }

    /// `WORKER_TABLE`: the name or ARN of a DynamoDB table with the string partition key `id`. Concurrency limits, rate
    /// limits and pauses then apply across all workers that share the table. This needs the `dynamodb` feature.
    ///
    /// Lambda invocations can overlap, so in Lambda the worker refuses a limit without a table. Pass `off` to accept
    /// that each invocation applies the limits separately.
    pub fn table(self, name_or_arn: impl Into<String>) -> Self {
        self.set(settings::TABLE, name_or_arn.into())
    }

    /// `WORKER_WATCH_ARNS`: the comma-separated ARNs of the state machines to watch, which are those that use your
    /// activities. While none of them has a running execution, an invocation returns without polling.
    pub fn watch_arns(self, arns: impl Into<String>) -> Self {
        self.set(settings::WATCH_ARNS, arns.into())
    }

    /// `WORKER_METRICS_NAMESPACE`: the CloudWatch namespace for metrics. The default is `SfnActivityWorker`, and `off`
    /// turns metrics off.
    pub fn metrics_namespace(self, namespace: impl Into<String>) -> Self {
        self.set(settings::METRICS_NAMESPACE, namespace.into())
    }

    /// Checks the settings and handlers together, and returns the worker.
    ///
    /// If `WORKER_SETTINGS_ARN` is set, this first reads further settings from that state machine, and blocks the
    /// thread while it does.
    ///
    /// # Errors
    ///
    /// Returns one error that lists every invalid setting, with its value and how to fix it.
    pub fn build(mut self) -> Result<Worker, Error> {
        let sdk = self.sdk.take();
        self.variables = settings_machine::load_blocking(self.settings(), sdk.clone())?;
        let plan = self.plan()?;
        if plan.config.table.is_some() && cfg!(not(feature = "dynamodb")) {
            refuse(&[format!("{} is set: turn on the crate's `dynamodb` feature, or unset it", settings::TABLE)])?;
        }
        if plan.config.activities.iter().any(|spec| spec.payload_bucket.is_some()) && cfg!(not(feature = "s3")) {
            refuse(&[format!("{} is set: turn on the crate's `s3` feature, or unset it", settings::PAYLOAD_BUCKET)])?;
        }
        Ok(Worker::new(plan, sdk))
    }

    /// Those in force.
    pub(crate) fn settings(&self) -> Settings {
        let mut settings = self.variables.clone();
        settings.extend(self.in_code.clone());
        settings
    }

    pub(crate) fn set(mut self, setting: impl fmt::Display, value: impl ToString) -> Self {
        self.in_code.insert(setting.to_string(), value.to_string());
        self
    }

    /// Gives a setting another default.
    #[cfg(feature = "stand-in")]
    pub(crate) fn or_set(self, setting: impl fmt::Display, value: impl ToString) -> Self {
        if self.is_set(&setting) { self } else { self.set(setting, value) }
    }

    pub(crate) fn is_set(&self, setting: impl fmt::Display) -> bool {
        self.settings().get(&setting.to_string()).is_some_and(|text| !text.trim().is_empty())
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("settings", &self.settings())
            .field("activities", &self.activities)
            .finish_non_exhaustive()
    }
}
