//! How an execution in the stand-in has ended.

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Succeeded { output: String },
    Failed { error: String, cause: String },
    TimedOut,
    Aborted,
}
