//! The token that stands for one task.

use std::fmt;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Error, ErrorKind, MAX_TOKEN_BYTES};

/// The token that Step Functions issues for one task, and that is needed to answer it.
///
/// You only need it for a [deferred](crate::Reply::Deferred) task. Treat it as a secret: its `Debug` output hides it,
/// so that it stays out of logs.
///
/// ```
/// use serde_json::json;
/// use sfn_activity_worker::testing::{Outcome, TestKit};
/// use sfn_activity_worker::{Context, Reply, TaskToken, Worker};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), sfn_activity_worker::Error> {
/// // The handler puts the token in a link. A channel stands in for the email.
/// let (outbox, inbox) = std::sync::mpsc::channel::<String>();
/// let ask = move |_order: u32, context: Context| {
///     outbox.send(format!("https://example.com/approve/{}", context.token().to_url_safe())).unwrap();
///     async { Ok(Reply::<()>::Deferred) }
/// };
/// let kit = TestKit::new(Worker::builder().handler(ask))?;
/// let execution = kit.start(42);
/// assert_eq!(kit.finish(&execution).await?, Outcome::Running);
///
/// // Later, your web server reads the token from the link and answers the task.
/// let link = inbox.try_recv().unwrap();
/// let token = TaskToken::from_url_safe(link.rsplit('/').next().unwrap())?;
/// kit.callbacks().succeed(&token, "approved").await?;
/// assert_eq!(execution.outcome(), Outcome::Succeeded(json!("approved")));
/// # Ok(())
/// # }
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct TaskToken(Arc<str>);

impl TaskToken {
    /// Wraps a token as Step Functions issued it.
    pub fn new(token: impl AsRef<str>) -> Self {
        Self(token.as_ref().into())
    }

    /// The token as Step Functions issued it, for the AWS CLI or another SDK.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// A short name for the task in logs. Forty bits of a hash say nothing of use about the token.
    pub(crate) fn task_id(&self) -> String {
        let mut hasher = DefaultHasher::new();
        hasher.write(self.0.as_bytes());
        format!("{:010x}", hasher.finish() >> 24)
    }

    /// Encodes the token using only letters, digits, `-` and `_`, so that it can go in any part of a URL.
    ///
    /// The format is unpadded base64url. It will never change, so links that you have sent keep working after a deploy.
    pub fn to_url_safe(&self) -> String {
        URL_SAFE_NO_PAD.encode(self.as_str())
    }

    /// Decodes a token that [`to_url_safe`](Self::to_url_safe) has encoded. Line breaks, spaces and padding are
    /// ignored.
    ///
    /// # Errors
    ///
    /// Returns [`ErrorKind::InvalidToken`] if the text is not such a token.
    pub fn from_url_safe(text: &str) -> Result<Self, Error> {
        let invalid = |problem: &str| {
            let fix = "Pass the whole of what TaskToken::to_url_safe gave, or a token as issued to TaskToken::new";
            Error::new(ErrorKind::InvalidToken, format!("the token {problem}. {fix}"))
        };
        if text.len() > 2 * MAX_TOKEN_BYTES {
            return Err(invalid("is longer than any that Step Functions issues"));
        }
        let text: String = text.split_whitespace().collect();
        let bytes = URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).map_err(|_| invalid("is not base64url"))?;
        let token = str::from_utf8(&bytes).ok().filter(|token| (1..=MAX_TOKEN_BYTES).contains(&token.len()));
        token.map(Self::new).ok_or_else(|| invalid("does not decode to a task token"))
    }
}

impl fmt::Debug for TaskToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TaskToken(..)")
    }
}

/// Serializes as the string that Step Functions issued.
impl Serialize for TaskToken {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for TaskToken {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::new)
    }
}
