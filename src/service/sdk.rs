//! What every adapter for an AWS SDK shares: the configuration, its clients and its errors.

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use aws_config::identity::IdentityCache;
use aws_config::retry::RetryConfig;
use aws_config::stalled_stream_protection::StalledStreamProtectionConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_sfn::error::{ProvideErrorMetadata, SdkError};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{ServiceError, ServiceFault};
use crate::model::chain;

/// Credentials that are refused are loaded again at most this often.
const RELOAD_INTERVAL: Duration = Duration::from_secs(5);

/// The SDK's configuration, which is replaced when its credentials are refused.
pub(crate) struct Sdk {
    /// A configuration that the user gave can only be asked again, not loaded again.
    is_given: bool,
    current: Mutex<(Arc<SdkConfig>, Option<Instant>)>,
}

impl Sdk {
    pub(crate) fn given(config: SdkConfig) -> Arc<Self> {
        Arc::new(Self { is_given: true, current: Mutex::new((Arc::new(config), None)) })
    }

    /// The SDK's defaults. Naming the region spares a look-up that could reach for instance metadata.
    pub(crate) async fn load(region: &str) -> Arc<Self> {
        let config = load(Some(Region::new(region.to_owned()))).await;
        Arc::new(Self { is_given: false, current: Mutex::new((Arc::new(config), None)) })
    }

    fn config(&self) -> Arc<SdkConfig> {
        self.current.lock().0.clone()
    }

    async fn reload(&self) {
        let old = {
            let (config, reloaded) = &mut *self.current.lock();
            if reloaded.is_some_and(|at| at.elapsed() < RELOAD_INTERVAL) {
                return;
            }
            *reloaded = Some(Instant::now());
            config.clone()
        };
        let new = if self.is_given {
            old.to_builder().identity_cache(IdentityCache::lazy().build()).build()
        } else {
            load(old.region().cloned()).await
        };
        self.current.lock().0 = Arc::new(new);
    }
}

async fn load(region: Option<Region>) -> SdkConfig {
    aws_config::defaults(BehaviorVersion::latest()).region(region).load().await
}

/// One service's clients, each made when its region is first called. They have their own
/// connections, which close when this is dropped.
pub(crate) struct Clients<C> {
    sdk: Arc<Sdk>,
    make: fn(&SdkConfig) -> C,
    by_region: Mutex<BTreeMap<String, (Arc<SdkConfig>, C)>>,
}

impl<C: Clone> Clients<C> {
    pub(crate) fn new(sdk: Arc<Sdk>, make: fn(&SdkConfig) -> C) -> Self {
        Self { sdk, make, by_region: Mutex::default() }
    }

    pub(crate) fn get(&self, region: &str) -> C {
        let config = self.sdk.config();
        let mut clients = self.by_region.lock();
        if let Some((_, client)) = clients.get(region).filter(|(made_from, _)| Arc::ptr_eq(made_from, &config)) {
            return client.clone();
        }
        let client = (self.make)(&single_attempt(&config, region));
        clients.insert(region.to_owned(), (config, client.clone()));
        client
    }

    /// Turns the SDK's result into the worker's. Refused credentials are loaded again for the next call.
    pub(crate) async fn check<T, E>(&self, result: Result<T, SdkError<E>>) -> Result<T, ServiceError>
    where
        E: ProvideErrorMetadata + Error + 'static,
    {
        let result = result.map_err(|error| classify(&error));
        if result.as_ref().is_err_and(|error| error.is_credentials) {
            Box::pin(self.sdk.reload()).await;
        }
        result
    }
}

/// A timeout in the user's configuration would hang up on polls, and a retry would start one
/// behind the budget's back.
fn single_attempt(config: &SdkConfig, region: &str) -> SdkConfig {
    let mut timeouts =
        TimeoutConfig::builder().disable_read_timeout().disable_operation_timeout().disable_operation_attempt_timeout();
    if let Some(connect) = config.timeout_config().and_then(TimeoutConfig::connect_timeout) {
        timeouts = timeouts.connect_timeout(connect);
    }
    config
        .to_builder()
        .behavior_version(config.behavior_version().unwrap_or_else(BehaviorVersion::latest))
        .region(Region::new(region.to_owned()))
        .retry_config(RetryConfig::disabled())
        .timeout_config(timeouts.build())
        .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
        .build()
}

fn classify<E: ProvideErrorMetadata + Error + 'static>(error: &SdkError<E>) -> ServiceError {
    if let Some(status) = error.raw_response().map(|reply| reply.status().as_u16()) {
        // The parser's own message could quote the body.
        let unreadable = format!("an unreadable reply with HTTP status {status}");
        return match (error.code(), status) {
            (Some(code), _) => ServiceError::refused(status, code, error.message().unwrap_or_default()),
            (None, ..300) => ServiceError::no_reply(unreadable),
            (None, 300..500) => ServiceError::new(ServiceFault::Refused, unreadable),
            (None, 500..) => ServiceError::new(ServiceFault::Uncertain, unreadable),
        };
    }
    let causes = || std::iter::successors(Some(error as &dyn Error), |cause| (*cause).source());
    let is_credentials = causes().any(|cause| cause.is::<CredentialsError>());
    let never_connected =
        causes().filter_map(|cause| cause.downcast_ref()).any(hyper_util::client::legacy::Error::is_connect);
    let was_not_sent = is_credentials || never_connected || matches!(error, SdkError::ConstructionFailure(_));
    let mut error =
        ServiceError::new(if was_not_sent { ServiceFault::Refused } else { ServiceFault::NoReply }, chain(error));
    error.is_credentials = is_credentials;
    error
}
