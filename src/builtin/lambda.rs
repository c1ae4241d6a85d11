//! What a Lambda handler is given and how it answers, whether it is a function or a runtime.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::de::IgnoredAny;
use serde_json::json;

use crate::handler::{Answer, Context, Failure, Reply, names};
use crate::model::Fields;

const DEFERRED_KEY: &str = "sfn-activity-worker:deferred";
/// What Step Functions calls an error that has no name of its own.
const UNKNOWN: &str = "Lambda.Unknown";

/// As JSON.
pub(super) fn client_context(context: &Context) -> Option<String> {
    let token = context.scope().spec.passes_token.then(|| ("taskToken", context.token().as_str().to_owned()));
    let custom =
        BTreeMap::from_iter(token.into_iter().chain(context.trace().map(|trace| ("traceparent", trace.traceparent()))));
    (!custom.is_empty()).then(|| json!({"custom": custom}).to_string())
}

/// The handler's return value as its task's answer.
pub(super) fn returned(payload: Vec<u8>, context: &Context) -> Answer {
    let invalid =
        |problem: String| Failure::new(names::INVALID_OUTPUT, format!("the handler's return value {problem}"));
    let text = String::from_utf8(payload).map_err(|error| invalid(format!("is not UTF-8 ({})", error.utf8_error())))?;
    if text.trim().is_empty() {
        return Ok(Reply::Now("null".to_owned()));
    }
    serde_json::from_str::<IgnoredAny>(&text)
        .map_err(|error| invalid(format!("is not JSON ({error}), as with NaN or bytes")))?;
    let defers =
        text.contains(DEFERRED_KEY) && matches!(&Fields::of(&text).0[..], [(key, "true")] if key == DEFERRED_KEY);
    match (defers, context.scope().spec.passes_token) {
        (false, _) => Ok(Reply::Now(text)),
        (true, true) => Ok(Reply::Deferred),
        (true, false) => {
            Err(invalid("defers the task, but nobody has its token; set WORKER_PASS_TOKEN=true".to_owned()))
        }
    }
}

/// An error that the handler threw. Its whole body is the cause, as for a Lambda task.
pub(super) fn thrown(body: &[u8]) -> Failure {
    let body = String::from_utf8_lossy(body);
    let fields = Fields::of(&body);
    let name = fields.text("errorType").filter(|name| !name.trim().is_empty()).unwrap_or_else(|| UNKNOWN.to_owned());
    // Java and .NET put the class's package first.
    let mut failure = if name.rsplit(['.', '$']).next() == Some("RetryAfter") {
        match fields.text("errorMessage").as_deref().and_then(leading_seconds) {
            Some(delay) => Failure::retry_after(delay, &body),
            None => Failure::retryable(&body),
        }
    } else {
        Failure::new(name, &body)
    };
    failure.is_thrown = true;
    failure
}

fn leading_seconds(message: &str) -> Option<Duration> {
    let number = message.trim_start().split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
    Duration::try_from_secs_f64(number.trim_end_matches('.').parse().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_keeps_its_name_and_retry_after_gives_its_seconds() {
        for (body, name, seconds) in [
            (r#"{"errorType": "KeyError", "errorMessage": "\ud800"}"#, "KeyError", None),
            (r#"{"errorType": "RetryAfter", "errorMessage": "30"}"#, "Worker.Retryable", Some(30.0)),
            (r#"{"errorType": "com.shop.RetryAfter", "errorMessage": " 2.5s. Busy"}"#, "Worker.Retryable", Some(2.5)),
            (r#"{"errorType": "RetryAfter", "errorMessage": "soon"}"#, "Worker.Retryable", None),
            ("no JSON", "Lambda.Unknown", None),
        ] {
            let failure = thrown(body.as_bytes());
            assert_eq!(
                (failure.error(), failure.cause(), failure.retry_after.map(|it| it.as_secs_f64())),
                (name, body, seconds)
            );
        }
    }
}
