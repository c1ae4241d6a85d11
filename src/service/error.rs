//! What a failed call means for the worker.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// Turned away for now: the call had no effect, and is worth another try.
    Throttled,
    /// Worth another try, but the call may have had its effect.
    Uncertain,
    /// The task is closed, by a timeout, a stopped execution or an earlier report.
    TaskGone,
    InvalidToken,
    /// The machine has had an execution of that name.
    NameTaken,
    /// The service refuses what the call carries.
    Rejected,
    /// The activity's KMS key can't be used.
    KeyUnusable,
    /// Another try won't help until someone changes the set-up.
    Permanent,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct ServiceError {
    pub(crate) fault: Fault,
    message: String,
}

impl ServiceError {
    /// Goes by the code, because the API model leaves out the common errors, such as throttling.
    pub(crate) fn refused(code: &str, message: &str) -> Self {
        let fault = match code {
            "ThrottlingException" | "KmsThrottlingException" | "ActivityWorkerLimitExceeded" => Fault::Throttled,
            "TaskTimedOut" | "TaskDoesNotExist" => Fault::TaskGone,
            "InvalidToken" => Fault::InvalidToken,
            "ExecutionAlreadyExists" => Fault::NameTaken,
            "InvalidOutput" | "ValidationException" => Fault::Rejected,
            "KmsAccessDeniedException" | "KmsInvalidStateException" => Fault::KeyUnusable,
            "AccessDeniedException"
            | "ActivityDoesNotExist"
            | "InvalidArn"
            | "InvalidClientTokenId"
            | "MissingAuthenticationTokenException"
            | "StateMachineDeleting"
            | "StateMachineDoesNotExist"
            | "StateMachineTypeNotSupported"
            | "UnrecognizedClientException" => Fault::Permanent,
            _ => Fault::Uncertain,
        };
        // Other messages can quote the token or the payload, and errors get logged.
        let safe_to_log = matches!(fault, Fault::Permanent | Fault::KeyUnusable) && !message.is_empty();
        let message = if safe_to_log { format!("{code}: {}", message.escape_debug()) } else { code.to_owned() };
        Self { fault, message }
    }

    pub(crate) fn no_reply(message: String) -> Self {
        Self { fault: Fault::Uncertain, message }
    }

    pub(crate) fn is_transient(&self) -> bool {
        matches!(self.fault, Fault::Throttled | Fault::Uncertain)
    }

    /// A sentence on what to look at, for a call of `action` that keeps failing.
    pub(crate) fn advice(&self, action: &str) -> String {
        match self.fault {
            Fault::KeyUnusable => {
                "Check that the activity's KMS key is enabled and allows the worker kms:Decrypt".into()
            }
            Fault::Throttled => format!("Check the account's quota for {action}"),
            Fault::Uncertain => "Check the credentials, the endpoint and the network path to Step Functions".into(),
            _ => format!("Check that the resource exists and that the worker's role allows {action} on it"),
        }
    }
}
