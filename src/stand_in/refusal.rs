//! The errors that Step Functions answers with.

use crate::service::ServiceError;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Refusal {
    pub(crate) code: &'static str,
    pub(crate) message: String,
}

impl Refusal {
    pub(crate) fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub(crate) fn if_longer(field: &str, value: &str, bytes: usize) -> Result<(), Self> {
        if value.len() > bytes {
            return Err(Self::new("ValidationException", format!("{field} must be at most {bytes} bytes long")));
        }
        Ok(())
    }

    pub(crate) fn unless_json(code: &'static str, text: &str) -> Result<(), Self> {
        let parsed = serde_json::from_str::<serde::de::IgnoredAny>(text);
        parsed.map(drop).map_err(|error| Self::new(code, format!("not JSON: {error}")))
    }
}

impl From<Refusal> for ServiceError {
    fn from(refusal: Refusal) -> Self {
        Self::refused(400, refusal.code, &refusal.message)
    }
}
