//! What `check` and `status` say where the states that share an activity disagree about an error.

use super::Contract;
use super::contract::ANY_OTHER_ERROR;

pub(crate) const FIX: &str = "give the odd state an activity of its own, or give all the states the same rules";

/// Nothing if they agree, or if their rules allow no circuit breaker that could hold the queue.
pub(crate) fn describe(contract: &Contract) -> Option<String> {
    let about = |name: &String| match name.as_str() {
        ANY_OTHER_ERROR => "only some are in a Map that continues after any error".to_owned(),
        _ => format!("only some take {name} for a normal answer"),
    };
    let disputes = contract.disputed_errors.iter().map(about).reduce(|all, next| format!("{all}, and {next}"))?;
    (contract.requeues && contract.retries_any_error).then(|| {
        format!(
            "the states that use the activity disagree: {disputes}. A task doesn't say which state sent it, so a run of \
             such errors holds the whole queue, as an outage would"
        )
    })
}
