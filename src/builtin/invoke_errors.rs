//! What each error of Lambda's Invoke means for a task.

use serde_json::json;

use crate::config::ActivitySpec;
use crate::config::settings::BATCH_SIZE;
use crate::handler::{Failure, Nature};
use crate::service::{ServiceError, ServiceFault};

/// The runtime failed before it reached the handler.
const INIT_ERRORS: [&str; 6] = [
    "Runtime.BuiltInModuleConflict",
    "Runtime.HandlerNotFound",
    "Runtime.ImportModuleError",
    "Runtime.InvalidEntrypoint",
    "Runtime.MalformedHandlerName",
    "Runtime.UserCodeSyntaxError",
];

/// An error that Lambda answered with, named as Step Functions names it for a Lambda task.
pub(super) fn of_service(error: &ServiceError) -> Failure {
    let unnamed = if error.fault == ServiceFault::Uncertain { "ServiceException" } else { "SdkClientException" };
    let failure = Failure::new(format!("Lambda.{}", error.code.as_deref().unwrap_or(unnamed)), error);
    let was_never_sent = error.fault == ServiceFault::Refused && error.code.is_none();
    let would_hit_every_task =
        matches!(error.fault, ServiceFault::FunctionUnavailable | ServiceFault::Permanent | ServiceFault::Throttled);
    if would_hit_every_task || was_never_sent || error.is_credentials {
        return failure.of_nature(Nature::NotCalled);
    }
    failure
}

/// An error that the function answered with.
pub(super) fn of_function(thrown: Failure, spec: &ActivitySpec) -> Failure {
    if thrown.error() == "Function.ResponseSizeTooLarge"
        && let Some(batch) = spec.batch
    {
        let size = batch.size;
        let message =
            format!("the reply to a batch exceeded Lambda's limit of 6 MB; lower {BATCH_SIZE}, which is {size}");
        let body = json!({"errorType": thrown.error(), "errorMessage": message});
        return Failure::thrown(thrown.error(), &message, &body.to_string());
    }
    if INIT_ERRORS.contains(&thrown.error()) { thrown.of_nature(Nature::NotCalled) } else { thrown }
}
