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

/// Heartbeats and answers [deferred](crate::Reply::Deferred) tasks from any process, with the
/// worker's retries and limits. Cheap to clone.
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
/// Every call fails with [`ErrorKind::TaskClosed`] if the task has been answered, timed out or
/// stopped, or the service doesn't know the token, and with [`ErrorKind::ReportFailed`] if it could
/// not be delivered.
#[derive(Clone)]
pub struct Callbacks {
    service: Arc<dyn Service>,
    store: Option<Arc<dyn Store>>,
    bucket: Option<Bucket>,
    region: Arc<str>,
    retry_time: Duration,
}

impl Callbacks {
    /// Uses the AWS SDK's usual credentials, endpoint and region, and `WORKER_PAYLOAD_BUCKET` if the
    /// `s3` feature is on.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new).
    pub async fn from_env() -> Result<Self, Error> {
        let callbacks = Self::new(&aws_config::load_defaults(BehaviorVersion::latest()).await)?;
        match std::env::var(PAYLOAD_BUCKET.variable()) {
            Ok(url) if !url.trim().is_empty() && callbacks.store.is_some() => callbacks.payload_bucket(&url),
            _ => Ok(callbacks),
        }
    }

    /// Uses your own SDK configuration, whose region must be the activity's.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidSettings`] if it has no region: a token doesn't name one.
    pub fn new(sdk: &SdkConfig) -> Result<Self, Error> {
        let missing = "no region is configured, and a token names none. Set AWS_REGION to the activity's region";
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

    /// Stores an output past 256 KiB under `s3://bucket/prefix` and answers with a pointer, as the worker does.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidSettings`] for another form, or without the `s3` feature.
    pub fn payload_bucket(self, url: &str) -> Result<Self, Error> {
        let refuse = |fix| Error::new(ErrorKind::InvalidSettings, format!("the payload bucket is {url:?}: {fix}"));
        self.store.as_ref().ok_or_else(|| refuse("turn on the crate's `s3` feature"))?;
        Ok(Self { bucket: Some(Bucket::parse(url).ok_or_else(|| refuse(Bucket::FORM))?), ..self })
    }

    /// How long each call may take, retries included. 30 s by default, and at least 1 s.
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

    /// Ends the task with this output.
    ///
    /// An output that is too large or is not JSON fails the task, as a handler's would, and this
    /// call then returns [`ErrorKind::OutputRejected`].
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

    /// Ends the task with this failure.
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
