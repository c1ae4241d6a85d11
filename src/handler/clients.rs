//! Recognises the errors by which common clients report that the API has refused a call. docs/aws.md names the source
//! of each format.
//!
//! Only an error's name and the fixed parts of its message are read. The rest may quote a user's data, which can hold
//! any number or word.

use std::time::Duration;

use super::{names, wait};
use crate::model::{cut, is_same_error};

/// Only this much of a message is read, because every known pattern is at its start or at the end of its first
/// paragraph.
const MAX_MESSAGE_BYTES: usize = 4_096;

/// Why the API refused a call, according to its client's error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sign {
    Throttle {
        wait: Option<Duration>,
    },
    /// The account has no credit left, so no call will work until somebody pays.
    NoCredit,
    /// The request is larger than the API's limit, so no wait would help.
    TooLarge,
    /// The API says that it can serve nobody for now. That may be an overload or an outage.
    Unavailable,
}

/// A client's error, with what stands before and after the HTTP status at the start of its message.
const STATUS_FORMATS: [(&str, &str, &str); 16] = [
    // requests, urllib, httpx, aiohttp and axios
    ("HTTPError", "", " Client Error: "),
    ("HTTPError", "", " Server Error: "),
    ("HTTPError", "HTTP Error ", ": "),
    ("HTTPStatusError", "Client error '", " "),
    ("HTTPStatusError", "Server error '", " "),
    ("ClientResponseError", "", ", message="),
    ("AxiosError", "Request failed with status code ", ""),
    // openai and anthropic
    ("RateLimitError", "Error code: ", " - "),
    ("RateLimitError", "", " "),
    ("InternalServerError", "Error code: ", ""),
    ("InternalServerError", "", " "),
    ("BadRequestError", "Error code: ", " - "),
    ("BadRequestError", "", " "),
    // google-api-core and google-genai
    ("ResourceExhausted", "", " "),
    ("TooManyRequests", "", " "),
    ("ClientError", "", " RESOURCE_EXHAUSTED. "),
];
/// Older packages for Python print the whole body of the reply. The API's own text follows this, in either kind of quote.
const BEFORE_TEXT_IN_BODY: &str = "'message': ";
/// LiteLLM puts its own name first, and then the API's text after a dash.
const AROUND_LITELLM: (&str, &str) = ("litellm.", " - ");
/// Too many requests, and overloaded.
const THROTTLE_STATUSES: [&str; 2] = ["429", "529"];
/// Of the statuses for a server's errors, this is the only one that a bad request is not supposed to cause.
const UNAVAILABLE_STATUS: &str = "503";
const THROTTLE_NAMES: [&str; 2] = ["RateLimitError", "OverloadedError"];
/// The codes that botocore retries as throttles, without those that a wait may not fix. Other SDKs use them as error
/// names.
const AWS_THROTTLES: [&str; 11] = [
    "BandwidthLimitExceeded",
    "EC2ThrottledException",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
];
/// How APIs begin the text of a throttle.
const THROTTLE_TEXTS: [&str; 6] =
    ["rate limit", "slow down", "too many requests", "status code (no body)", "overloaded", "request too large"];
const NO_CREDIT_TEXTS: [&str; 2] = ["You exceeded your current quota", "Your credit balance is too low"];

/// Returns why the API refused the call, if this is a known client's error. `trace` is the whole error, with its stack
/// if it has one.
pub(super) fn classify(name: &str, message: &str, trace: &str) -> Option<Sign> {
    let message = cut(message, MAX_MESSAGE_BYTES);
    let is = |listed: &str| is_same_error(listed, name);
    let formats = STATUS_FORMATS.iter().filter(|(listed, ..)| is(listed));
    let mut parsed = formats.filter_map(|(_, before, after)| status_and_text(message, before, after));
    let (status, text) =
        parsed.next().or_else(|| unnamed_status_and_text(name, message, trace)).unwrap_or(("", message));
    let text = text_of_api(text).unwrap_or(text);
    let kind = error_type(name, message);
    let is_throttle = THROTTLE_STATUSES.contains(&status)
        || can_only_be_throttle(name)
        || matches!(kind, Some("overloaded_error" | "rate_limit_error"))
        || is_throttle_without_status(name, message);

    // Google's text for an ordinary throttle is the same as OpenAI's for an account without credit. Only Google's link
    // to its page on limits tells them apart.
    let names_no_credit = NO_CREDIT_TEXTS.iter().any(|start| text.starts_with(start)) && !text.contains("google");
    if kind == Some("billing_error") || (names_no_credit && (is_throttle || status == "400")) {
        Some(Sign::NoCredit)
    } else if is_throttle && text.starts_with("Request too large") {
        Some(Sign::TooLarge)
    } else if is_throttle {
        Some(Sign::Throttle { wait: wait::advised_in(text) })
    } else {
        (status == UNAVAILABLE_STATUS).then_some(Sign::Unavailable)
    }
}

/// Whether an error of this name is a refusal by the API, whatever its message.
pub(super) fn can_only_be_throttle(name: &str) -> bool {
    THROTTLE_NAMES.into_iter().chain(AWS_THROTTLES).any(|listed| is_same_error(listed, name))
}

/// The API's own words, if a client has wrapped them.
fn text_of_api(text: &str) -> Option<&str> {
    if text.starts_with('{') {
        return text.split_once(BEFORE_TEXT_IN_BODY)?.1.strip_prefix(['\'', '"']);
    }
    Some(text.strip_prefix(AROUND_LITELLM.0)?.split_once(AROUND_LITELLM.1)?.1)
}

fn status_and_text<'a>(message: &'a str, before: &str, after: &str) -> Option<(&'a str, &'a str)> {
    let (status, rest) = message.strip_prefix(before)?.split_at_checked(3)?;
    let is_status = status.bytes().all(|digit| digit.is_ascii_digit()) && !rest.starts_with(char::is_alphanumeric);
    is_status.then_some((status, rest.strip_prefix(after)?))
}

/// The openai package for Node.js names every error `Error`, and starts its message with the status. A handler's own
/// "429 rows failed" looks the same, so the error counts only if its stack shows the client or its text is one that
/// APIs are known to send.
fn unnamed_status_and_text<'a>(name: &str, message: &'a str, trace: &str) -> Option<(&'a str, &'a str)> {
    let (status, text) = status_and_text(message, "", " ").filter(|_| name == "Error")?;
    let starts_with = |start: &&str| text.get(..start.len()).is_some_and(|it| it.eq_ignore_ascii_case(start));
    let is_from_api =
        THROTTLE_TEXTS.iter().chain(&NO_CREDIT_TEXTS).any(starts_with) || wait::advised_in(text).is_some();
    (is_from_api || trace.contains(".makeStatusError ")).then_some((status, text))
}

/// The anthropic packages end a message with `(…, type: NAME)`. An error inside a stream has that and no status.
fn error_type<'a>(name: &str, message: &'a str) -> Option<&'a str> {
    if !["APIError", "APIStatusError", "BadRequestError"].into_iter().any(|listed| is_same_error(listed, name)) {
        return None;
    }
    let (start, kind) = message.split("\n\n").next()?.strip_suffix(')')?.rsplit_once("type: ")?;
    (start.ends_with('(') || start.ends_with(", ")).then_some(kind)
}

fn is_throttle_without_status(name: &str, message: &str) -> bool {
    match name {
        // boto3. Inside a stream a code begins in lower case.
        "ClientError" | "EventStreamError" => {
            let code = message.strip_prefix("An error occurred (").and_then(|it| it.split_once(") when calling the "));
            code.is_some_and(|(code, _)| AWS_THROTTLES.iter().any(|listed| listed.eq_ignore_ascii_case(code)))
        }
        // urllib3, alone or under requests, when its own retries are used up
        "RetryError" | "MaxRetryError" => {
            message.ends_with("(Caused by ResponseError('too many 429 error responses'))")
        }
        "SlackApiError" => message
            .lines()
            .any(|line| line.starts_with("The server responded with: {'ok': False, 'error': 'ratelimited'")),
        // reqwest, as one link of a Rust error's chain
        names::TASK_FAILED | names::RETRYABLE => {
            message.split(": ").any(|link| link.starts_with("HTTP status client error (429 Too Many Requests) for url"))
        }
        _ => false,
    }
}
