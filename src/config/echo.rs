//! The values of `WORKER_ECHO`.

use crate::model::Arn;

/// Which tasks the binary answers with `echo` when it has no other handler.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Echo {
    Off,
    AnyTask,
    /// Only those of this copy of the sample machine.
    TasksOf(Arn),
}
