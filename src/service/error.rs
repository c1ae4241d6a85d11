//! What a failed call means for the worker.

use crate::model::Lifetime;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ServiceFault {
    /// Turned away for now: the call had no effect, and is worth another try.
    Throttled,
    /// Refused for another reason that may pass, or never sent. It had no effect either.
    Refused,
    /// The service failed. The call is worth another try, but may have had its effect.
    Uncertain,
    /// The same, but it was the reply that went missing.
    NoReply,
    /// The task is closed, by a timeout, a stopped execution or an earlier report.
    TaskGone,
    InvalidToken,
    /// Another caller came first: with that execution's name, or with a write to that item.
    Conflict,
    /// The service refuses what the call carries.
    Rejected,
    /// A KMS key can't be used.
    KeyUnusable,
    /// Lambda can't run the function now, for a reason that has nothing to do with the call.
    FunctionUnavailable,
    /// Another try won't help until someone changes the set-up.
    Permanent,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct ServiceError {
    pub(crate) fault: ServiceFault,
    /// The credentials are missing, wrong or expired, so loading them again may help.
    pub(crate) is_credentials: bool,
    /// The service's name for the error, if it gave one.
    pub(crate) code: Option<String>,
    message: String,
}

const BAD_SIGNATURE: [&str; 3] = ["InvalidSignatureException", "RequestExpired", "SignatureDoesNotMatch"];
const EXPIRED_KEY: [&str; 2] = ["ExpiredToken", "ExpiredTokenException"];
const UNKNOWN_KEY: [&str; 3] = ["InvalidAccessKeyId", "InvalidClientTokenId", "UnrecognizedClientException"];

/// The errors in Invoke's API model that come before the function runs, and would meet any call. Lambda
/// writes KMS in capitals, unlike Step Functions. EFSIOException is left out, since it may come midway.
const FUNCTION_UNAVAILABLE: &[&str] = &[
    "CodeArtifactUserDeletedException",
    "CodeArtifactUserFailedException",
    "CodeArtifactUserPendingException",
    "EC2AccessDeniedException",
    "EC2ThrottledException",
    "EC2UnexpectedException",
    "EFSMountConnectivityException",
    "EFSMountFailureException",
    "EFSMountTimeoutException",
    "ENILimitReachedException",
    "ENINotReadyException",
    "InvalidRuntimeException",
    "InvalidSecurityGroupIDException",
    "InvalidSubnetIDException",
    "InvalidZipFileException",
    "KMSAccessDeniedException",
    "KMSDisabledException",
    "KMSInvalidStateException",
    "KMSNotFoundException",
    "ModeNotSupportedException",
    "NoPublishedVersionException",
    "RecursiveInvocationException",
    "ResourceConflictException",
    "ResourceNotReadyException",
    "RuntimeAliasDeletedException",
    "RuntimeVersionDeletedException",
    "S3FilesMountConnectivityException",
    "S3FilesMountFailureException",
    "S3FilesMountTimeoutException",
    "ServiceQuotaExceededException",
    "SnapStartException",
    "SnapStartNotReadyException",
    "SnapStartRegenerationFailureException",
    "SnapStartTimeoutException",
    "SubnetIPAddressLimitReachedException",
];

impl ServiceError {
    /// A reply with an error's code. It goes by the code, because the API model leaves out the
    /// common errors, such as throttling.
    pub(crate) fn refused(status: u16, code: &str, message: &str) -> Self {
        let fault = match code {
            "ThrottlingException"
            | "KmsThrottlingException"
            | "ActivityWorkerLimitExceeded"
            | "ProvisionedThroughputExceededException"
            | "RequestLimitExceeded"
            | "TooManyRequestsException" => ServiceFault::Throttled,
            "TaskTimedOut" | "TaskDoesNotExist" => ServiceFault::TaskGone,
            "InvalidToken" => ServiceFault::InvalidToken,
            "ConditionalCheckFailedException" | "ExecutionAlreadyExists" => ServiceFault::Conflict,
            "InvalidExecutionInput" | "InvalidOutput" | "NoSuchKey" | "ValidationException" => ServiceFault::Rejected,
            "KmsAccessDeniedException" | "KmsInvalidStateException" => ServiceFault::KeyUnusable,
            "AccessDenied"
            | "AccessDeniedException"
            | "NoSuchBucket"
            | "PermanentRedirect"
            | "ActivityDoesNotExist"
            | "InvalidArn"
            | "InvalidParameterValueException"
            | "MissingAuthenticationTokenException"
            | "ResourceNotFoundException"
            | "StateMachineDeleting"
            | "StateMachineDoesNotExist"
            | "StateMachineTypeNotSupported" => ServiceFault::Permanent,
            _ if FUNCTION_UNAVAILABLE.contains(&code) => ServiceFault::FunctionUnavailable,
            _ if UNKNOWN_KEY.contains(&code) => ServiceFault::Permanent,
            _ if status >= 500 => ServiceFault::Uncertain,
            _ => ServiceFault::Refused,
        };
        let is_bad_signature = BAD_SIGNATURE.contains(&code);
        // Other messages can quote the token or the payload, and errors get logged. After its
        // first line, one about a signature quotes the request with its session token.
        let safe_to_log =
            matches!(fault, ServiceFault::Permanent | ServiceFault::KeyUnusable | ServiceFault::FunctionUnavailable)
                || is_bad_signature;
        let mut message = match message.lines().next().filter(|_| safe_to_log) {
            // AWS puts names in single quotes, which need no escaping.
            Some(line) => format!("{code}: {}", line.escape_debug()).replace("\\'", "'"),
            None => code.to_owned(),
        };
        if is_bad_signature {
            message += " (a signature also fails if this host's clock is more than 5 minutes off)";
        }
        let is_credentials = is_bad_signature || EXPIRED_KEY.contains(&code) || UNKNOWN_KEY.contains(&code);
        Self { fault, is_credentials, code: Some(code.to_owned()), message }
    }

    pub(crate) fn new(fault: ServiceFault, message: impl Into<String>) -> Self {
        Self { fault, is_credentials: false, code: None, message: message.into() }
    }

    pub(crate) fn no_reply(message: impl Into<String>) -> Self {
        Self::new(ServiceFault::NoReply, message)
    }

    pub(crate) fn is_transient(&self) -> bool {
        matches!(self.fault, ServiceFault::Throttled | ServiceFault::Refused | ServiceFault::FunctionUnavailable)
            || self.may_have_landed()
    }

    /// A long-running worker outlives its credentials, so it gives new ones time to appear.
    pub(crate) fn is_worth_a_retry(&self, lifetime: Lifetime) -> bool {
        self.is_transient() || (self.is_credentials && lifetime == Lifetime::LongRunning)
    }

    pub(crate) fn may_have_landed(&self) -> bool {
        matches!(self.fault, ServiceFault::Uncertain | ServiceFault::NoReply)
    }

    /// A sentence on what to look at, for a call of `action` that keeps failing.
    pub(crate) fn advice(&self, action: &str) -> String {
        match self.fault {
            _ if self.is_credentials => "Check the worker's AWS credentials".into(),
            ServiceFault::KeyUnusable if action.starts_with("states:Describe") => {
                "Check that the state machine's KMS key is enabled, and allows the worker kms:Decrypt".into()
            }
            ServiceFault::KeyUnusable if action != "states:GetActivityTask" => {
                "What this call carries is encrypted with the state machine's KMS key, under the state machine's role. \
                 Check that this key is enabled, and allows that role kms:Decrypt and kms:GenerateDataKey"
                    .into()
            }
            ServiceFault::KeyUnusable => {
                "Check that the activity's KMS key is enabled and allows the worker kms:Decrypt".into()
            }
            ServiceFault::InvalidToken => {
                "Check that reports go to the endpoint and the account that polls go to".into()
            }
            ServiceFault::Rejected if action.starts_with("dynamodb:") => {
                "Check that the DynamoDB table has the string partition key id and no sort key. If it does, the item \
                 exceeds one of DynamoDB's limits: delete the item, and report this as a bug"
                    .into()
            }
            ServiceFault::Throttled => format!("Check the account's quota for {action}"),
            _ if self.is_transient() => "Check the credentials, the endpoint and the network path to AWS".into(),
            _ => format!("Check that the resource exists and that the worker's role allows {action} on it"),
        }
    }
}
