//! The stand-in's HTTP front: AWS's JSON 1.0 protocol, on loopback only.

use std::convert::Infallible;
use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use aws_config::{BehaviorVersion, SdkConfig};
use aws_sdk_sfn::config::{Credentials, SharedCredentialsProvider};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::StandIn;
use super::refusal::Refusal;
use super::{operations, table_operations};
use crate::model::MAX_STORED_BYTES;

/// Room for the largest payload with every character escaped.
const MAX_BODY_BYTES: usize = 2 << 20;
/// The header that names the operation.
pub(crate) const TARGET: &str = "x-amz-target";

/// Serves until it is dropped, which also closes its connections.
pub(crate) struct Server {
    pub(crate) port: u16,
    _serving: AbortOnDropHandle<()>,
}

impl Server {
    /// Port 0 takes a free one. Half of `latency` comes before each call and half after.
    pub(crate) async fn start(stand_in: StandIn, port: u16, latency: Duration) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
        let port = listener.local_addr()?.port();
        Ok(Self { port, _serving: AbortOnDropHandle::new(tokio::spawn(accept(listener, stand_in, latency))) })
    }

    pub(crate) fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// A configuration that can reach nothing but this server, whatever the environment says.
    pub(crate) fn sdk_config(&self) -> SdkConfig {
        let credentials = SharedCredentialsProvider::new(Credentials::new("local", "local", None, None, "stand-in"));
        // From 2025-08-07 on, the SDK's client would send these calls to any HTTP_PROXY.
        #[expect(deprecated)]
        let behavior = BehaviorVersion::v2025_01_17();
        let config = SdkConfig::builder().behavior_version(behavior).endpoint_url(self.endpoint());
        config.credentials_provider(credentials).build()
    }
}

async fn accept(listener: TcpListener, stand_in: StandIn, latency: Duration) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!(%error, "the stand-in could not accept a connection");
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        // Only speed depends on it.
        let _ = stream.set_nodelay(true);
        let stand_in = stand_in.clone();
        let service = service_fn(move |request| respond(stand_in.clone(), request, latency));
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn respond(
    stand_in: StandIn,
    request: Request<Incoming>,
    latency: Duration,
) -> Result<Response<String>, Infallible> {
    // Even a sleep of zero lasts until the timer's next tick.
    let travel = async || {
        if !latency.is_zero() {
            sleep(latency / 2).await;
        }
    };
    travel().await;
    if request.uri().path().starts_with("/2015-03-31/functions/") {
        return Ok(no_such_function());
    }
    if request.method() != Method::POST {
        let response = serve_object(&stand_in, request).await;
        travel().await;
        return Ok(response);
    }
    let (head, body) = request.into_parts();
    let target = head.headers.get(TARGET).and_then(|target| target.to_str().ok()).unwrap_or_default();
    let reply = match Limited::new(body, MAX_BODY_BYTES).collect().await {
        Ok(body) => call(&stand_in, target, &body.to_bytes()).await,
        Err(error) => Err(Refusal::new("ValidationException", format!("the request's body: {error}"))),
    };
    travel().await;
    Ok(response_of(reply))
}

pub(crate) fn response_of(reply: Result<Value, Refusal>) -> Response<String> {
    let (status, body) = match reply {
        Ok(reply) => (StatusCode::OK, reply),
        Err(Refusal { code, message }) => (StatusCode::BAD_REQUEST, json!({"__type": code, "message": message})),
    };
    let mut response = Response::new(body.to_string());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/x-amz-json-1.0"));
    response
}

fn no_such_function() -> Response<String> {
    let message = "the stand-in has no Lambda functions, so run the handler's code with WORKER_RUNTIME";
    let mut response = Response::new(json!({"__type": "ResourceNotFoundException", "Message": message}).to_string());
    *response.status_mut() = StatusCode::NOT_FOUND;
    response
}

/// S3's PUT, GET and HEAD, with the bucket in the path. hyper leaves the body out of a HEAD's reply.
async fn serve_object(stand_in: &StandIn, request: Request<Incoming>) -> Response<String> {
    let (head, body) = request.into_parts();
    let path = head.uri.path().trim_start_matches('/');
    let found = if head.method == Method::PUT {
        let bytes = Limited::new(body, MAX_STORED_BYTES).collect().await.ok().map(|body| body.to_bytes());
        let text = bytes
            .and_then(|bytes| String::from_utf8(bytes.into()).ok())
            .ok_or((StatusCode::BAD_REQUEST, "InvalidRequest"));
        text.map(|text| stand_in.with(|model, _| model.objects.insert(path.to_owned(), text.into())))
            .map(|_| String::new())
    } else {
        stand_in
            .with(|model, _| model.objects.get(path).map(ToString::to_string))
            .ok_or((StatusCode::NOT_FOUND, "NoSuchKey"))
    };
    found.map(Response::new).unwrap_or_else(|(status, code)| {
        let mut response = Response::new(format!("<Error><Code>{code}</Code></Error>"));
        *response.status_mut() = status;
        response
    })
}

pub(crate) async fn call(stand_in: &StandIn, target: &str, body: &[u8]) -> Result<Value, Refusal> {
    let fields = serde_json::from_slice(body).map_err(|error| {
        Refusal::new("SerializationException", format!("the request is not a JSON object: {error}"))
    })?;
    if let Some(operation) = target.strip_prefix("DynamoDB_20120810.") {
        return stand_in
            .with(|model, now| table_operations::call(&mut model.table, now, operation, &Value::Object(fields)));
    }
    operations::call(stand_in, target.strip_prefix("AWSStepFunctions.").unwrap_or(target), fields).await
}
