//! The narrow view of Lambda that a function as a handler needs, and its adapter for the SDK.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aws_config::SdkConfig;
use aws_sdk_lambda::Client;
use aws_sdk_lambda::config::Builder;
use aws_sdk_lambda::operation::RequestId;
use aws_sdk_lambda::primitives::Blob;
use aws_sdk_lambda::types::InvocationType;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;

pub(crate) use super::invoke_client::MakeRoom;
use super::{Call, Clients, Sdk, invoke_client};

const TRACE_HEADER: &str = "x-amzn-trace-id";

/// A function's name, alias or ARN, and the region that holds it.
pub(crate) struct FunctionRef {
    pub(crate) name: String,
    pub(crate) region: String,
}

impl FunctionRef {
    /// An ARN has a region of its own.
    pub(crate) fn new(name: &str, default_region: &str) -> Self {
        let region = name.strip_prefix("arn:").and_then(|arn| arn.split(':').nth(2)).unwrap_or(default_region);
        Self { name: name.to_owned(), region: region.to_owned() }
    }
}

#[derive(Default)]
pub(crate) struct Description {
    pub(crate) arn: String,
    /// How long one call can take. For a durable function that is its whole execution.
    pub(crate) timeout: Duration,
    /// Every call must name a tenant.
    pub(crate) isolates_tenants: bool,
    /// On Managed Instances, Lambda answers at the timeout and lets the code run on.
    pub(crate) outruns_timeout: bool,
    #[cfg_attr(not(feature = "main"), expect(dead_code, reason = "only a command reads another worker's settings"))]
    pub(crate) environment: BTreeMap<String, String>,
}

pub(crate) struct Invocation<'a> {
    /// Shared with the SDK's request, since a copy for each slot would crowd a small function.
    pub(crate) payload: &'a Bytes,
    /// As JSON.
    pub(crate) client_context: Option<&'a str>,
    pub(crate) xray_header: Option<String>,
    pub(crate) make_room: MakeRoom,
}

pub(crate) struct Returned {
    pub(crate) payload: Vec<u8>,
    /// The function threw an error, which Lambda also answers with HTTP 200.
    pub(crate) is_error: bool,
    /// The function's own log lines have it.
    pub(crate) request_id: Option<String>,
}

/// Each call is one attempt with no timeout.
pub(crate) trait Functions: Send + Sync {
    fn describe<'a>(&'a self, function: &'a FunctionRef) -> Call<'a, Description>;
    /// Succeeds if the caller may invoke the function, and runs nothing.
    fn dry_run<'a>(&'a self, function: &'a FunctionRef) -> Call<'a, ()>;
    fn invoke<'a>(&'a self, function: &'a FunctionRef, invocation: &'a Invocation<'a>) -> Call<'a, Returned>;
}

pub(crate) struct Lambda(Clients<Client>);

impl Lambda {
    pub(crate) fn new(sdk: Arc<Sdk>) -> Self {
        Self(Clients::new(sdk, client))
    }

    /// Lambda queues the event, and answers at once.
    #[cfg(feature = "main")]
    pub(crate) fn send_event<'a>(&'a self, function: &FunctionRef, event: &str) -> Call<'a, ()> {
        let request = self.0.get(&function.region).invoke().function_name(&function.name).payload(Blob::new(event));
        let request = request.invocation_type(InvocationType::Event);
        Box::pin(async move { self.0.check(request.send().await.map(drop)).await })
    }
}

fn client(sdk: &SdkConfig) -> Client {
    let http = sdk.http_client().unwrap_or_else(invoke_client::new);
    Client::from_conf(Builder::from(sdk).http_client(http).build())
}

impl Functions for Lambda {
    fn describe<'a>(&'a self, function: &'a FunctionRef) -> Call<'a, Description> {
        let request = self.0.get(&function.region).get_function_configuration().function_name(&function.name);
        Box::pin(async move {
            let reply = self.0.check(request.send().await).await?;
            let seconds = reply.durable_config.and_then(|durable| durable.execution_timeout).max(reply.timeout);
            Ok(Description {
                isolates_tenants: reply.tenancy_config.is_some(),
                outruns_timeout: reply.capacity_provider_config.is_some(),
                arn: reply.function_arn.unwrap_or_default(),
                timeout: Duration::from_secs(seconds.unwrap_or(3).unsigned_abs().into()),
                environment: reply.environment.and_then(|it| it.variables).into_iter().flatten().collect(),
            })
        })
    }

    fn dry_run<'a>(&'a self, function: &'a FunctionRef) -> Call<'a, ()> {
        let request = self.0.get(&function.region).invoke().function_name(&function.name);
        Box::pin(
            async move { self.0.check(request.invocation_type(InvocationType::DryRun).send().await.map(drop)).await },
        )
    }

    fn invoke<'a>(&'a self, function: &'a FunctionRef, invocation: &'a Invocation<'a>) -> Call<'a, Returned> {
        let payload = Blob::from_maybe_shared(invocation.payload.clone());
        let request = self.0.get(&function.region).invoke().function_name(&function.name).payload(payload);
        let request = request.set_client_context(invocation.client_context.map(|json| STANDARD.encode(json)));
        let trace = invocation.xray_header.clone();
        let make_room = invocation.make_room.clone();
        let request = request.customize().mutate_request(move |request| {
            request.add_extension(make_room.clone());
            // The SDK has added the worker's own header, whose "not sampled" would turn the function's tracing off.
            request.headers_mut().remove(TRACE_HEADER);
            trace.iter().for_each(|header| drop(request.headers_mut().insert(TRACE_HEADER, header.clone())));
        });
        Box::pin(async move {
            let reply = self.0.check(request.send().await).await?;
            Ok(Returned {
                request_id: reply.request_id().map(str::to_owned),
                payload: reply.payload.map(Blob::into_inner).unwrap_or_default(),
                is_error: reply.function_error.is_some(),
            })
        })
    }
}
