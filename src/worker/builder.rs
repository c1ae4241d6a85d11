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
use crate::config::{Settings, refuse, settings};
use crate::handler::{Context, Failure, Handler, NamedError, Output, know_type, typed_batch_handler, typed_handler};
use crate::invocation::ReplyHook;
use crate::model::Error;
use crate::task::Hooks;

/// Collects a worker's handlers and settings. [`build`](Self::build) checks them together.
///
/// Each setter stands for one `WORKER_*` variable and overrides it.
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

impl Builder {
    /// The handler for every activity that has none of its own.
    ///
    /// A handler is an async function from an input and a [`Context`] to an output or a
    /// [`Failure`]. It runs on the Tokio runtime that the worker is started from. [`handler_fn`](crate::handler_fn)
    /// makes one of a function with another error type, and [`State`](crate::State) of one that borrows shared state.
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

    /// Like [`handler`](Self::handler), for up to [`batch_size`](Self::batch_size) tasks in one call.
    ///
    /// It returns one result for each task, in order, or a failure for them all. A task whose input
    /// doesn't fit the type fails alone, and is left out.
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

    /// The handler for one activity, given by its name or its ARN.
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

    /// Makes the worker know this type wherever it lies in an error, so that it keeps its meaning through `?`, anyhow
    /// and other errors' sources. A type that a handler returns is known already. This holds for the whole process.
    pub fn error_type<E: NamedError + 'static>(self) -> Self {
        know_type::<E>();
        self
    }

    /// Adds a limit to `WORKER_LIMITS`, which holds over all activities that [name it](Self::limit).
    ///
    /// ```
    /// use sfn_activity_worker::{Activity, Limit, Worker};
    ///
    /// let builder = Worker::from_env()
    ///     .named_limit("vendor", Limit::new().concurrency(3).tasks_per_second(5.0))
    ///     .activity(Activity::new("checkout").limit("vendor").weight(10))
    ///     .activity(Activity::new("backfill").limit("vendor"))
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

    /// `WORKER_LIMITS`: all [named limits](Self::named_limit) as one JSON object, like `{"vendor": {"concurrency": 3}}`.
    pub fn limits_json(self, limits: impl Into<String>) -> Self {
        self.set(settings::LIMITS, limits.into())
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

    /// `WORKER_ACTIVITY_ARN`: one ARN, or several with commas.
    pub fn activity_arn(self, arns: impl Into<String>) -> Self {
        self.set(settings::ACTIVITY_ARN, arns.into())
    }

    /// `WORKER_RELEASE_ARN`: a release machine for each activity, in the same order, with commas.
    pub fn release_arn(self, arns: impl Into<String>) -> Self {
        self.set(settings::RELEASE_ARN, arns.into())
    }

    activity_setters!();

    /// `WORKER_RESERVE_SECONDS`: the time kept before the deadline for reports. 5 by default, and at least 1.
    pub fn reserve_time(self, time: Duration) -> Self {
        self.set(settings::RESERVE_SECONDS, time.as_secs_f64())
    }

    /// `WORKER_NAME`: the worker's name in execution histories, cut to 80 bytes. By default the
    /// function's name and the request id, or the host's name and the process id.
    pub fn name(self, name: impl Into<String>) -> Self {
        self.set(settings::NAME, name.into())
    }

    /// `WORKER_TABLE`: a DynamoDB table with the string partition key `id`. Concurrency, rate and
    /// pauses then hold across all workers that share it. It needs the `dynamodb` feature.
    ///
    /// In Lambda a limit needs one. `off` accepts that each invocation keeps the limits by itself.
    pub fn table(self, name_or_arn: impl Into<String>) -> Self {
        self.set(settings::TABLE, name_or_arn.into())
    }

    /// `WORKER_WATCH_ARNS`: state machines, with commas. While none has a running execution, an
    /// invocation doesn't poll.
    pub fn watch_arns(self, arns: impl Into<String>) -> Self {
        self.set(settings::WATCH_ARNS, arns.into())
    }

    /// `WORKER_METRICS_NAMESPACE`: `SfnActivityWorker` by default; `off` writes no metrics.
    pub fn metrics_namespace(self, namespace: impl Into<String>) -> Self {
        self.set(settings::METRICS_NAMESPACE, namespace.into())
    }

    /// Checks the settings and handlers together. If `WORKER_SETTINGS_ARN` is set, it first reads the settings
    /// from there, and blocks meanwhile.
    ///
    /// # Errors
    ///
    /// One error that names each bad setting, its value and the fix.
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
