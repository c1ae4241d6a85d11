//! The default handler, for trying a deployment and its `Retry` and `Catch` rules.

use crate::handler::{Failure, Handler, Reply, decode, raw_handler};
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Default, Deserialize)]
struct Request<'a> {
    /// Kept as text, so that numbers keep every digit.
    #[serde(borrow)]
    value: Option<&'a RawValue>,
    delay_ms: Option<u64>,
    fail: Option<Fail>,
}

#[derive(Deserialize)]
#[serde(expecting = r#"an object like {"error": "Name", "cause": "Why"}"#)]
struct Fail {
    error: Option<String>,
    cause: Option<String>,
}

pub(crate) fn handler() -> Arc<dyn Handler> {
    raw_handler(|input: String, _| async move {
        let request: Request = if input.trim_start().starts_with('{') { decode(&input)? } else { Request::default() };
        if let Some(delay) = request.delay_ms {
            tokio::time::sleep(Duration::from_millis(delay)).await;
        }
        if let Some(Fail { error, cause }) = request.fail {
            return Err(Failure::new(error.unwrap_or_default(), cause.unwrap_or_default()));
        }
        Ok(Reply::Now([r#"{"result":"SUCCESS","echo":"#, request.value.map_or("null", RawValue::get), "}"].concat()))
    })
}
