//! Spares each call the SDK's work on headers that the worker has no use for.
//!
//! Only the binary does this, since it takes `aws-runtime`, a crate that AWS keeps for its own SDKs.

use aws_runtime::invocation_id::InvocationIdInterceptor;
use aws_runtime::request_info::RequestInfoInterceptor;
use aws_runtime::user_agent::UserAgentInterceptor;
use aws_sdk_sfn::config::interceptors::{
    BeforeSerializationInterceptorContextRef, BeforeTransmitInterceptorContextMut,
};
use aws_sdk_sfn::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_sfn::error::BoxError;
use aws_smithy_runtime_api::client::interceptors::disable_interceptor;

const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));

#[derive(Debug)]
pub(super) struct Lean;

impl Intercept for Lean {
    fn name(&self) -> &'static str {
        "Lean"
    }

    fn read_before_execution(
        &self,
        _: &BeforeSerializationInterceptorContextRef,
        bag: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let state = bag.interceptor_state();
        state.store_put(disable_interceptor::<InvocationIdInterceptor>(
            "it ties the SDK's retries together, and they are off",
        ));
        state.store_put(disable_interceptor::<RequestInfoInterceptor>("it counts the SDK's retries, and they are off"));
        state.store_put(disable_interceptor::<UserAgentInterceptor>(
            "it formats and signs a long header afresh for each call",
        ));
        Ok(())
    }

    fn modify_before_transmit(
        &self,
        call: &mut BeforeTransmitInterceptorContextMut,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        call.request_mut().headers_mut().insert("user-agent", USER_AGENT);
        Ok(())
    }
}
