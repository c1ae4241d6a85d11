//! Bugs put in on purpose, to show that the checks notice them.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, timeout};

use super::incidents::Kind;
use super::scenario::{Scenario, Trouble};
use super::settings::Work;
use crate::drain::Host;
use crate::invocation::Plan;
use crate::lease::{Attributes, Table};
use crate::model::{Arn, TaskToken};
use crate::service::{Call, Executions, MachineDescription, Progress, Report, Revision, RunningPage, Service, Task};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Sabotage {
    /// The usual short poll: a timeout of 5 s around the call.
    DropPolls,
    /// Polls start without a check that a task would get its time.
    BudgetNoTaskTime,
    /// Heartbeats end 20 s into the invocation.
    StopHeartbeats,
    /// A read of the table shows no holder, as if every lease had expired.
    HideHolder,
    /// A successor doesn't learn of its predecessor's tasks.
    HideFinishing,
    /// A holder's right to poll lasts ten minutes longer.
    HoldForLong,
    /// A holder that has stopped renewing is taken to use no slots.
    ForgetSlots,
    /// A read of the table shows no open job.
    ForgetJobs,
    /// A job's item is never deleted, so its slot is never freed.
    KeepJobs,
    /// A start that is repeated has a new name.
    RenameJobs,
    /// A task that is not to blame fails under its own name.
    NeverRequeue,
    /// A breaker that is set never opens.
    NeverOpenBreaker,
    /// Each invocation has a named limit's lease of its own.
    KeepNamedLimitAlone,
    /// A read of the table shows nothing of an operator's commands.
    IgnoreOperator,
    /// Each invocation lets ten times the units through.
    SpendTenfold,
    /// Each task is a group of its own.
    MixGroups,
    /// All tasks are one group.
    OneGroup,
}

impl Sabotage {
    /// Spares the search the seeds that lack the fault which brings the bug out.
    pub(super) fn can_show_in(self, scenario: &Scenario) -> bool {
        let mut kinds = scenario.incidents.iter().map(|incident| incident.kind);
        let settings = scenario.settings();
        let first = &settings.activities[0];
        let is_protected = first.requeues && first.breaker_failures > 0 && settings.has_table;
        let trouble = scenario.bad_release.as_ref().map(|release| release.trouble);
        // A batch of several groups is noticed at once, which would hide the promise that is tried.
        let has_batches = settings.activities.iter().any(|own| own.batch_size > 0);
        match self {
            Self::MixGroups | Self::OneGroup if has_batches => false,
            Self::DropPolls | Self::BudgetNoTaskTime | Self::StopHeartbeats => true,
            Self::HideHolder | Self::HideFinishing => settings.has_table,
            Self::HoldForLong => settings.has_table && kinds.any(|kind| kind == Kind::Kill),
            Self::ForgetSlots => settings.has_table && kinds.any(|kind| matches!(kind, Kind::CutOff(_))),
            Self::ForgetJobs | Self::KeepJobs => first.work == Work::Jobs && first.concurrency < 64,
            Self::RenameJobs => first.work == Work::Jobs && scenario.mishaps > 0.01,
            Self::NeverRequeue => is_protected && trouble.is_some(),
            Self::NeverOpenBreaker => is_protected && trouble == Some(Trouble::Throws),
            Self::KeepNamedLimitAlone => settings.has_table && settings.has_named_limit(),
            Self::IgnoreOperator => !scenario.commands.is_empty(),
            Self::SpendTenfold => settings.has_table && first.has_units && !scenario.has_faults(),
            Self::MixGroups => settings.has_table && first.groups.is_some_and(|limits| limits.concurrency.is_some()),
            Self::OneGroup => {
                first.groups == Some(Default::default()) && scenario.has_sound_handler() && !scenario.has_faults()
            }
        }
    }

    pub(super) fn apply(self, plan: &mut Plan, invocation: &mut Host) {
        for spec in plan.served.iter_mut().map(|served| Arc::make_mut(&mut served.spec)) {
            match self {
                Self::BudgetNoTaskTime => spec.task_time = Duration::ZERO,
                Self::SpendTenfold => spec.units_per_minute = spec.units_per_minute.map(|units| units * 10.0),
                Self::MixGroups => spec.groups.iter_mut().for_each(|groups| groups.key = "/parent".into()),
                Self::OneGroup => spec.groups.iter_mut().for_each(|groups| groups.key = "/nothing".into()),
                _ => {}
            }
        }
        for spec in &mut plan.config.activities {
            match self {
                Self::NeverRequeue => spec.given.requeues = Some(false),
                Self::NeverOpenBreaker => spec.given.breaker_failures = Some(crate::config::BreakerSetting::Off),
                _ => {}
            }
        }
        if self == Self::KeepNamedLimitAlone {
            let host = format!("{:x}", fastrand::u64(..));
            plan.config.limits.iter_mut().for_each(|limit| limit.name.clone_from(&host));
            let specs = plan.served.iter_mut().map(|served| Arc::make_mut(&mut served.spec));
            specs.for_each(|spec| spec.limit = spec.limit.as_ref().map(|_| host.clone()));
        }
        if let Some(table) = &mut invocation.table {
            *table = Arc::new(Tampering { sabotage: self, inner: table.clone() });
        }
        if let (Self::RenameJobs, Some(executions)) = (self, &mut invocation.backends.executions) {
            *executions = Arc::new(Renaming { inner: executions.clone(), starts: Mutex::default() });
        }
        invocation.service =
            Arc::new(Saboteur { sabotage: self, inner: invocation.service.clone(), began: Instant::now() });
    }
}

struct Tampering {
    sabotage: Sabotage,
    inner: Arc<dyn Table>,
}

impl Table for Tampering {
    fn get<'a>(&'a self, id: &'a str) -> Call<'a, Attributes> {
        Box::pin(async move {
            let mut item = self.inner.get(id).await?;
            let has_renewal = item.get("renewal").is_some_and(|renewal| renewal.is_object());
            match self.sabotage {
                Sabotage::HideHolder => drop(item.remove("holder")),
                Sabotage::HideFinishing => drop(item.remove("finishing")),
                Sabotage::IgnoreOperator => item.retain(|name, _| name != "operator_pause" && name != "limit_override"),
                Sabotage::ForgetJobs => drop(item.remove("jobs")),
                Sabotage::ForgetSlots if has_renewal => item["renewal"]["slots"] = json!(0),
                Sabotage::HoldForLong if has_renewal => {
                    item["renewal"]["lapses"] = json!(item["renewal"]["lapses"].as_u64().unwrap() + 600_000);
                }
                _ => {}
            }
            Ok(item)
        })
    }

    fn update<'a>(&'a self, id: &'a str, revision: u64, set: Attributes) -> Call<'a, Option<Attributes>> {
        self.inner.update(id, revision, set)
    }

    fn count_wake_up<'a>(&'a self, id: &'a str) -> Call<'a, Attributes> {
        self.inner.count_wake_up(id)
    }

    fn delete<'a>(&'a self, id: &'a str) -> Call<'a, ()> {
        if self.sabotage == Sabotage::KeepJobs { Box::pin(std::future::pending()) } else { self.inner.delete(id) }
    }
}

struct Renaming {
    inner: Arc<dyn Executions>,
    starts: Mutex<BTreeSet<String>>,
}

impl Executions for Renaming {
    fn describe_machine<'a>(&'a self, machine: &'a Arn) -> Call<'a, MachineDescription> {
        self.inner.describe_machine(machine)
    }

    fn start<'a>(&'a self, machine: &'a Arn, name: &'a str, input: &'a str) -> Call<'a, ()> {
        let is_first = self.starts.lock().unwrap().insert(name.to_owned());
        let name = if is_first { name.to_owned() } else { format!("{name}-again") };
        Box::pin(async move { self.inner.start(machine, &name, input).await })
    }

    fn describe<'a>(&'a self, machine: &'a Arn, name: &'a str) -> Call<'a, Progress> {
        self.inner.describe(machine, name)
    }

    fn stop<'a>(&'a self, machine: &'a Arn, name: &'a str) -> Call<'a, ()> {
        self.inner.stop(machine, name)
    }

    fn time_since_last_run<'a>(&'a self, machine: &'a Arn) -> Call<'a, Option<Duration>> {
        self.inner.time_since_last_run(machine)
    }

    fn running<'a>(&'a self, machine: &'a Arn, page: Option<&'a str>) -> Call<'a, RunningPage> {
        self.inner.running(machine, page)
    }

    fn definition_of<'a>(&'a self, region: &'a str, execution: &'a str) -> Call<'a, Revision> {
        self.inner.definition_of(region, execution)
    }
}

struct Saboteur {
    sabotage: Sabotage,
    inner: Arc<dyn Service>,
    began: Instant,
}

impl Service for Saboteur {
    fn poll<'a>(&'a self, activity: &'a Arn, worker: &'a str) -> Call<'a, Option<Task>> {
        let poll = self.inner.poll(activity, worker);
        if self.sabotage != Sabotage::DropPolls {
            return poll;
        }
        Box::pin(async { timeout(Duration::from_secs(5), poll).await.unwrap_or(Ok(None)) })
    }

    fn heartbeat<'a>(&'a self, region: &'a str, token: &'a TaskToken) -> Call<'a, ()> {
        let is_skipped = self.sabotage == Sabotage::StopHeartbeats && self.began.elapsed().as_secs() >= 20;
        if is_skipped { Box::pin(async { Ok(()) }) } else { self.inner.heartbeat(region, token) }
    }

    fn report<'a>(&'a self, region: &'a str, token: &'a TaskToken, report: &'a Report) -> Call<'a, ()> {
        self.inner.report(region, token, report)
    }

    fn start_execution<'a>(&'a self, machine: &'a Arn, name: Option<&'a str>, input: &'a str) -> Call<'a, ()> {
        self.inner.start_execution(machine, name, input)
    }

    fn has_running_execution<'a>(&'a self, machine: &'a Arn) -> Call<'a, bool> {
        self.inner.has_running_execution(machine)
    }
}
