//! Reads the environment variables that Lambda sets.

use std::env;

pub(super) fn variable(name: &str) -> String {
    env::var(name).unwrap_or_default().trim().to_ascii_uppercase()
}

pub(crate) fn inside_lambda() -> bool {
    !variable("AWS_LAMBDA_RUNTIME_API").is_empty()
}
