//! The Lambda Runtime API for one process, on a loopback port of its own.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::model::Fields;

/// What the process has asked or told.
pub(super) enum Call {
    /// It waits for an invocation.
    Next(oneshot::Sender<Response<String>>),
    InitError(Vec<u8>),
    Posted {
        request_id: String,
        result: Posted,
    },
}

pub(super) enum Posted {
    Output(Vec<u8>),
    Error(Vec<u8>),
    TooLarge { bytes: String },
}

/// Serves until it is dropped.
pub(super) struct Api {
    pub(super) address: SocketAddr,
    pub(super) calls: mpsc::Receiver<Call>,
    _serving: AbortOnDropHandle<()>,
}

impl Api {
    pub(super) async fn start(max_body_bytes: usize) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (address, (sender, calls)) = (listener.local_addr()?, mpsc::channel(2));
        let serving = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            // After an error the port closes, and the process fails as one that crashed does.
            while let Ok((stream, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                // Only speed depends on it.
                let _ = stream.set_nodelay(true);
                let sender = sender.clone();
                let service = service_fn(move |request| respond(request, sender.clone(), max_body_bytes));
                connections.spawn(
                    http1::Builder::new().auto_date_header(false).serve_connection(TokioIo::new(stream), service),
                );
            }
        });
        Ok(Self { address, calls, _serving: AbortOnDropHandle::new(serving) })
    }
}

async fn respond(
    request: Request<Incoming>,
    calls: mpsc::Sender<Call>,
    max_bytes: usize,
) -> Result<Response<String>, Infallible> {
    let (head, body) = request.into_parts();
    let path = Vec::from_iter(head.uri.path().trim_start_matches("/2018-06-01/runtime/").split('/'));
    let status = |status| {
        let mut response = Response::new("{}".to_owned());
        *response.status_mut() = status;
        Ok(response)
    };
    let call = match path[..] {
        ["invocation", "next"] => {
            let (sender, invocation) = oneshot::channel();
            let _ = calls.send(Call::Next(sender)).await;
            // Without an invocation, the process is about to be killed.
            return if let Ok(invocation) = invocation.await { Ok(invocation) } else { pending().await };
        }
        ["init", "error"] => match read(body, max_bytes, true).await {
            Some(Posted::Error(body)) => Call::InitError(body),
            _ => return status(StatusCode::BAD_REQUEST),
        },
        ["invocation", id, kind @ ("response" | "error")] => match read(body, max_bytes, kind == "error").await {
            Some(result) => Call::Posted { request_id: id.to_owned(), result },
            None => return status(StatusCode::BAD_REQUEST),
        },
        _ => return status(StatusCode::NOT_FOUND),
    };
    let _ = calls.send(call).await;
    status(StatusCode::ACCEPTED)
}

/// Nothing, if the body was cut off.
async fn read(body: Incoming, max_bytes: usize, is_error: bool) -> Option<Posted> {
    // An error's body gives its name, however long its message.
    let limit = max_bytes + (6 << 20);
    let length = body.size_hint().exact();
    let collected = match Limited::new(body, limit).collect().await {
        Ok(collected) => collected,
        Err(error) if error.is::<LengthLimitError>() => {
            let bytes = length.map_or_else(|| format!("more than {limit}"), |length| length.to_string());
            return Some(Posted::TooLarge { bytes });
        }
        Err(_) => return None,
    };
    if let Some(error) = collected.trailers().and_then(stream_error) {
        return Some(Posted::Error(error));
    }
    let bytes = collected.to_bytes().into();
    Some(if is_error { Posted::Error(bytes) } else { Posted::Output(bytes) })
}

/// A streaming handler that fails halfway says so in trailers: the error's name, and its body in base64.
fn stream_error(trailers: &HeaderMap) -> Option<Vec<u8>> {
    let name = trailers.get("lambda-runtime-function-error-type")?;
    let body = trailers.get("lambda-runtime-function-error-body").and_then(|body| STANDARD.decode(body).ok());
    let body = body.unwrap_or_default();
    let text = String::from_utf8_lossy(&body);
    if Fields::of(&text).text("errorType").is_some() {
        return Some(body);
    }
    let error = json!({"errorType": String::from_utf8_lossy(name.as_bytes()), "errorMessage": text});
    Some(error.to_string().into())
}
