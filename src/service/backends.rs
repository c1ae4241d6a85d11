//! The AWS services that handlers call.

use std::sync::Arc;

#[cfg(feature = "functions")]
use super::functions;
#[cfg(feature = "s3")]
use super::s3;
use super::{Executions, Sdk, Store, aws};

/// What handlers call, on connections of one invocation's own.
#[derive(Clone, Default)]
pub(crate) struct Backends {
    pub(crate) executions: Option<Arc<dyn Executions>>,
    pub(crate) store: Option<Arc<dyn Store>>,
    #[cfg(feature = "functions")]
    pub(crate) functions: Option<Arc<dyn functions::Functions>>,
}

impl Backends {
    /// Makes no client yet.
    pub(crate) fn connect(sdk: &Arc<Sdk>) -> Self {
        Self {
            executions: Some(Arc::new(aws::Aws::new(sdk.clone()))),
            #[cfg(feature = "s3")]
            store: Some(Arc::new(s3::S3::new(sdk.clone()))),
            #[cfg(not(feature = "s3"))]
            store: None,
            #[cfg(feature = "functions")]
            functions: Some(Arc::new(functions::Lambda::new(sdk.clone()))),
        }
    }
}
