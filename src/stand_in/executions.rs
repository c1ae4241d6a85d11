//! The stand-in's executions, as jobs and watching see them.

use std::time::Duration;

use super::StandIn;
use super::execution::{Ending, Stage};
use crate::model::Arn;
use crate::service::{Call, Executions, MachineDescription, Progress, RunningPage, Service};

impl Executions for StandIn {
    fn describe_machine<'a>(&'a self, machine: &'a Arn) -> Call<'a, MachineDescription> {
        Box::pin(async move {
            let definition = self.with(|model, _| model.machine(machine).map(|machine| machine.source.clone()))?;
            Ok(MachineDescription { definition, is_express: false })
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

    fn running<'a>(&'a self, machine: &'a Arn, _: Option<&'a str>) -> Call<'a, RunningPage> {
        Box::pin(async move {
            Ok(self.with(|model, _| {
                let oldest = model.executions.iter().find(|it| it.ending().is_none() && it.machine.arn == *machine);
                RunningPage { oldest: oldest.map(|execution| execution.arn.clone()), next_page: None }
            }))
        })
    }

    fn definition_of<'a>(&'a self, _: &'a str, execution: &'a str) -> Call<'a, String> {
        Box::pin(async move {
            Ok(self
                .with(|model, _| model.execution_id(execution).map(|id| model.executions[id].machine.source.clone()))?)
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
