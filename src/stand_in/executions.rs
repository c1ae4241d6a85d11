//! The stand-in's executions, as jobs and watching see them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::time::Instant;

use super::StandIn;
use super::execution::{Ending, Execution, Stage};
use super::model::MAX_PAGE;
use crate::model::Arn;
use crate::service::{Call, Executions, MachineDescription, Progress, Revision, Running, RunningPage, Service};

impl StandIn {
    /// Only the order of these dates matters, and on a paused clock that must not depend on real time.
    fn date(&self, at: Instant) -> SystemTime {
        UNIX_EPOCH + (at - self.0.began)
    }
}

impl Executions for StandIn {
    fn describe_machine<'a>(&'a self, machine: &'a Arn) -> Call<'a, MachineDescription> {
        Box::pin(async move {
            let machine = self.with(|model, _| model.machine(machine).cloned())?;
            Ok(MachineDescription {
                definition: machine.source.clone(),
                revision_id: machine.revision_id(),
                is_express: false,
            })
        })
    }

    fn start<'a>(&'a self, machine: &'a Arn, name: &'a str, input: &'a str) -> Call<'a, ()> {
        self.start_execution(machine, Some(name), input)
    }

    fn describe<'a>(&'a self, machine: &'a Arn, name: &'a str) -> Call<'a, Progress> {
        Box::pin(async move {
            Ok(self.with(|model, _| match model.execution_id(&machine.execution(name)) {
                Ok(id) => progress(model.executions[id].ending().cloned()),
                Err(_) => Progress::Missing,
            }))
        })
    }

    fn stop<'a>(&'a self, machine: &'a Arn, name: &'a str) -> Call<'a, ()> {
        Box::pin(async move {
            let id = self.with(|model, _| model.execution_id(&machine.execution(name)))?;
            self.with(|model, now| model.stop(now, id));
            Ok(())
        })
    }

    fn time_since_last_run<'a>(&'a self, machine: &'a Arn) -> Call<'a, Option<Duration>> {
        Box::pin(async move {
            Ok(self.with(|model, now| {
                let own = model.executions.iter().filter(|execution| execution.machine.arn == *machine);
                own.map(|it| if let Stage::Ended { at, .. } = it.stage { now - at } else { Duration::ZERO }).min()
            }))
        })
    }

    fn running<'a>(&'a self, machine: &'a Arn, page: Option<&'a str>) -> Call<'a, RunningPage> {
        let listed =
            |it: &Execution| Running { arn: it.arn.clone(), started: self.date(it.began), version: it.version_arn() };
        Box::pin(async move {
            self.with(|model, _| {
                let (page, next_page) = model.list(machine, page, MAX_PAGE, |it| it.ending().is_none())?;
                Ok(RunningPage { executions: page.into_iter().map(listed).collect(), next_page })
            })
        })
    }

    fn definition_of<'a>(&'a self, _: &'a str, execution: &'a str) -> Call<'a, Revision> {
        Box::pin(async move {
            let machine =
                self.with(|model, _| model.execution_id(execution).map(|id| model.executions[id].machine.clone()))?;
            Ok(Revision {
                definition: machine.source.clone(),
                id: machine.revision_id(),
                made: self.date(machine.updated),
            })
        })
    }
}

fn progress(ending: Option<Ending>) -> Progress {
    match ending {
        None => Progress::Running,
        Some(Ending::Succeeded { output }) => Progress::Succeeded { output },
        Some(Ending::Failed { error, cause }) => Progress::Failed { error, cause },
        Some(Ending::TimedOut) => Progress::TimedOut,
        Some(Ending::Aborted) => Progress::Aborted { error: String::new(), cause: String::new() },
    }
}
