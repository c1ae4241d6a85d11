//! Finds the definitions that running executions have, without asking about each execution.
//!
//! Those that were started on one version share its definition. The rest got whichever revision was current as they
//! started, so one question for each revision is enough.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::model::Arn;
use crate::service::{CallFailed, Calls, Executions, MachineDescription, Revision, Running};

/// Calls `found` with each definition that these executions have. It may leave out the `current` one.
pub(super) async fn find(
    service: &dyn Executions,
    machine: &Arn,
    current: &MachineDescription,
    executions: &[Running],
    calls: Calls,
    mut found: impl FnMut(&str),
) -> Result<(), CallFailed> {
    let revision_of = async |execution: &Running| {
        let describe = || service.definition_of(machine.region(), &execution.arn);
        calls.retry("states:DescribeStateMachineForExecution", describe).await
    };
    let one_of_each_version = BTreeMap::from_iter(executions.iter().filter_map(|it| Some((it.version.as_ref()?, it))));
    for execution in Vec::from_iter(one_of_each_version.into_values()) {
        found(&revision_of(execution).await?.definition);
    }

    // A redrive moves an execution up the list, and leaves it its definition.
    let mut newest_first = Vec::from_iter(executions.iter().filter(|execution| execution.version.is_none()));
    newest_first.sort_by_key(|execution| Reverse(execution.started));
    let Some(oldest) = newest_first.pop() else { return Ok(()) };
    let oldest = revision_of(oldest).await?;
    if oldest.id == current.revision_id && oldest.definition == current.definition {
        return Ok(());
    }
    found(&oldest.definition);
    let mut rest = newest_first.into_iter();
    let mut next = rest.next();
    while let Some(execution) = next {
        let Revision { definition, id, made } = revision_of(execution).await?;
        found(&definition);
        // A revision that is younger than its execution has a date that says nothing.
        if (id == oldest.id && definition == oldest.definition) || made > execution.started {
            break;
        }
        next = rest.find(|older| older.started < made);
    }
    Ok(())
}
