//! Answering a deferred task from outside the worker.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use aws_config::{BehaviorVersion, SdkConfig};
use serde::Serialize;

use crate::builtin::payload::Payloads;
use crate::config::settings::PAYLOAD_BUCKET;
use crate::handler::{Failure, encode};
use crate::model::{Bucket, Error, ErrorKind, Lifetime, TaskOutcome, TaskToken};
use crate::service::aws::Aws;
use crate::service::{Backends, Sdk, Service, ServiceFault, Store, retry};
use crate::task::report::{Delivery, Recipient, ReportError, deliver, undelivered};

/// Answers [deferred](crate::Reply::Deferred) tasks, and sends heartbeats for them, from any process.
///
/// It retries calls and checks the size of outputs just as the worker does, and is cheap to clone. This example answers
/// a task when someone clicks the link that a handler sent them. [`TaskToken`] has an example that runs both sides in a
/// test.
///
/// ```no_run
/// use sfn_activity_worker::{Callbacks, Error, TaskToken};
///
/// async fn on_click(token_from_link: &str) -> Result<(), Error> {
///     let token = TaskToken::from_url_safe(token_from_link)?;
///     Callbacks::from_env().await?.succeed(&token, "approved").await
/// }
/// ```
///
/// # Errors
///
/// Every call fails with [`ErrorKind::TaskClosed`] if the task has already been answered, has timed out or was stopped,
/// or if Step Functions doesn't know the token. It fails with [`ErrorKind::ReportFailed`] if the request could not be
/// delivered.
#[derive(Clone)]
pub struct Callbacks {
    service: Arc<dyn Service>,
    store: Option<Arc<dyn Store>>,
    bucket: Option<Bucket>,
    region: Arc<str>,
    retry_time: Duration,
}

impl Callbacks {
    /// Uses the AWS SDK's usual credentials, endpoint and region. With the `s3` feature, it also reads
    /// `WORKER_PAYLOAD_BUCKET`.
    ///
    /// # Errors
    ///
    /// The same as for [`new`](Self::new).
    pub async fn from_env() -> Result<Self, Error> {
        let callbacks = Self::new(&aws_config::load_defaults(BehaviorVersion::latest()).await)?;
        match std::env::var(PAYLOAD_BUCKET.variable()) {
            Ok(url) if !url.trim().is_empty() && callbacks.store.is_some() => callbacks.payload_bucket(&url),
            _ => Ok(callbacks),
        }
    }

    /// Uses your own SDK configuration. Its region must be the activity's region.
    ///
    /// # Errors
    ///
    /// Returns [`ErrorKind::InvalidSettings`] if the configuration has no region, since a token doesn't say which
    /// region it is from.
    pub fn new(sdk: &SdkConfig) -> Result<Self, Error> {
        let missing = "no region is configured, and a task token doesn't say which region it is from. \
                       Set AWS_REGION to the activity's region";
        let region = sdk.region().ok_or_else(|| Error::new(ErrorKind::InvalidSettings, missing))?.as_ref();
        let sdk = Sdk::given(sdk.clone());
        Ok(Self::with_service(Arc::new(Aws::new(sdk.clone())), region).with_store(Backends::connect(&sdk).store, None))
    }

    pub(crate) fn with_service(service: Arc<dyn Service>, region: &str) -> Self {
        Self { service, store: None, bucket: None, region: region.into(), retry_time: Duration::from_secs(30) }
    }

    pub(crate) fn with_store(self, store: Option<Arc<dyn Store>>, bucket: Option<Bucket>) -> Self {
        Self { store, bucket, ..self }
    }

    /// Stores any output larger than 256 KiB under `s3://bucket/prefix`, and answers the task with a reference to the
    /// stored object, as the worker does.
    ///
    /// # Errors
    ///
    /// Returns [`ErrorKind::InvalidSettings`] if the URL has another form, or if the `s3` feature is off.
    pub fn payload_bucket(self, url: &str) -> Result<Self, Error> {
        let refuse = |fix| Error::new(ErrorKind::InvalidSettings, format!("the payload bucket is {url:?}: {fix}"));
        self.store.as_ref().ok_or_else(|| refuse("turn on the crate's `s3` feature"))?;
        Ok(Self { bucket: Some(Bucket::parse(url).ok_or_else(|| refuse(Bucket::FORM))?), ..self })
    }

    /// Sets how long each call may take, including its retries. The default is 30 seconds, and the minimum is 1.
    #[must_use]
    pub fn retry_time(mut self, time: Duration) -> Self {
        self.retry_time = time.max(Duration::from_secs(1));
        self
    }

    /// Tells Step Functions that the task is still being worked on.
    pub async fn heartbeat(&self, token: &TaskToken) -> Result<(), Error> {
        let action = "states:SendTaskHeartbeat";
        let lifetime = self.lifetime();
        let sent =
            retry(action, lifetime, || lifetime.deadline(), || self.service.heartbeat(&self.region, token)).await;
        sent.map_err(|gave_up| match gave_up.error.fault {
            ServiceFault::TaskGone | ServiceFault::InvalidToken => closed(),
            _ => undelivered(action, &gave_up.error),
        })
    }

    /// Makes the task succeed with this output.
    ///
    /// If the output is too large or can't be serialized as JSON, the task fails instead, as it would for a handler.
    /// This call then returns [`ErrorKind::OutputRejected`].
    pub async fn succeed(&self, token: &TaskToken, output: impl Serialize) -> Result<(), Error> {
        let output = match (encode(&output), self.store.as_deref().zip(self.bucket.as_ref())) {
            (Ok(output), Some((store, bucket))) => {
                let stored = Payloads { store, bucket, region: &self.region }.offload(output).await;
                Ok(stored.map_err(|failed| Error::new(ErrorKind::ReportFailed, failed.to_string()))?)
            }
            (output, _) => output,
        };
        let Some(failure) = self.report(token, output).await? else { return Ok(()) };
        Err(Error::new(ErrorKind::OutputRejected, format!("the task failed instead, as {failure}")))
    }

    /// Makes the task fail with this error name and cause.
    pub async fn fail(&self, token: &TaskToken, failure: Failure) -> Result<(), Error> {
        self.report(token, Err(failure)).await.map(drop)
    }

    /// Returns the failure that the task ended with, if it did.
    async fn report(&self, token: &TaskToken, result: Result<String, Failure>) -> Result<Option<Failure>, Error> {
        let to = Recipient { service: &*self.service, region: &self.region, token, lifetime: self.lifetime() };
        match deliver(to, result, || to.lifetime.deadline()).await {
            Delivery { problem: Some(ReportError::Everyone(error) | ReportError::ThisTask(error)), .. } => Err(error),
            Delivery { outcome: TaskOutcome::Revoked, .. } => Err(closed()),
            Delivery { failure, .. } => Ok(failure),
        }
    }

    /// Of one call with its retries.
    fn lifetime(&self) -> Lifetime {
        Lifetime::from_now(Some(self.retry_time))
    }
}

fn closed() -> Error {
    let message = "Step Functions has no open task with this token: it was answered, timed out or stopped, \
                   or the token is damaged or from another region";
    Error::new(ErrorKind::TaskClosed, message)
}

impl fmt::Debug for Callbacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callbacks").field("region", &self.region).finish_non_exhaustive()
    }
}
