//! What a Lambda handler is given and how it answers, whether it is a function or a runtime.

use std::collections::BTreeMap;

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
        .map_err(|error| invalid(format!("is not JSON ({error}), which can happen if it contains NaN or bytes")))?;
    let defers =
        text.contains(DEFERRED_KEY) && matches!(&Fields::of(&text).0[..], [(key, "true")] if key == DEFERRED_KEY);
    match (defers, context.scope().spec.passes_token) {
        (false, _) => Ok(Reply::Now(text)),
        (true, true) => Ok(Reply::Deferred),
        (true, false) => Err(invalid(
            "defers the task, but the handler was not given the task token, so nothing could answer it later; set \
             WORKER_PASS_TOKEN=true"
                .to_owned(),
        )),
    }
}

/// An error that the handler threw. Its whole body is the cause, as for a Lambda task.
pub(super) fn thrown(body: &[u8]) -> Failure {
    let body = String::from_utf8_lossy(body);
    let fields = Fields::of(&body);
    let name = fields.text("errorType").filter(|name| !name.trim().is_empty()).unwrap_or_else(|| UNKNOWN.to_owned());
    Failure::thrown(&name, &fields.text("errorMessage").unwrap_or_default(), &body)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::handler::Nature;

    #[test]
    fn an_error_keeps_its_name_and_retry_after_gives_its_seconds() {
        let told_to_wait = |seconds: Option<f64>| Nature::Throttled { wait: seconds.map(Duration::from_secs_f64) };
        for (body, name, nature) in [
            (r#"{"errorType": "KeyError", "errorMessage": "\ud800"}"#, "KeyError", Nature::Thrown),
            (r#"{"errorType": "RetryAfter", "errorMessage": "30"}"#, "Worker.Retryable", told_to_wait(Some(30.0))),
            (
                r#"{"errorType": "a.RetryAfter", "errorMessage": " 2.5s. Busy"}"#,
                "Worker.Retryable",
                told_to_wait(Some(2.5)),
            ),
            (
                r#"{"errorType": "Function<RetryAfter>", "errorMessage": "6m0s"}"#,
                "Worker.Retryable",
                told_to_wait(Some(360.0)),
            ),
            (r#"{"errorType": "RetryAfter", "errorMessage": "soon"}"#, "Worker.Retryable", told_to_wait(None)),
            ("no JSON", "Lambda.Unknown", Nature::Thrown),
        ] {
            let failure = thrown(body.as_bytes());
            assert_eq!((failure.error(), failure.cause(), failure.nature()), (name, body, nature));
        }
    }
}
