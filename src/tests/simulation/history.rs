//! What happened under one seed, as the checks see it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::handler::{Input, Run};
use super::scenario::Scenario;
use super::settings::{Own, Settings};
use crate::lease::Millis;
use crate::model::{Arn, Error, Summary};
use crate::stand_in::execution::{Execution, Stage, Step};
use crate::stand_in::model::Model;
use crate::tests::network::{Effect, Op, Record};
use crate::tests::remote::Call;

/// Tokio's timers round up to a millisecond.
pub(super) const ROUNDING: Duration = Duration::from_millis(2);

pub(super) type Checked = Result<(), String>;
pub(super) type Span = (Instant, Instant);

macro_rules! require {
    ($condition:expr, $($complaint:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($complaint)+));
        }
    };
}

pub(super) use require;

pub(super) struct History {
    pub(super) scenario: Arc<Scenario>,
    pub(super) began: Instant,
    pub(super) ended: Instant,
    pub(super) model: Model,
    pub(super) invocations: Vec<Invoked>,
    pub(super) indexes: Vec<IndexSample>,
    pub(super) vendors_calls: Vec<Call>,
}

/// An activity's open jobs at one moment: when each took its slot, and its token if its item was there.
pub(super) struct IndexSample {
    pub(super) at: Instant,
    pub(super) activity: Arn,
    pub(super) jobs: BTreeMap<String, (Millis, Option<String>)>,
}

/// An invocation, or a long-running worker.
pub(super) struct Invoked {
    pub(super) name: String,
    pub(super) settings: Arc<Settings>,
    pub(super) began: Instant,
    pub(super) deadline: Option<Instant>,
    pub(super) told_to_stop: Option<Instant>,
    pub(super) ended: Instant,
    pub(super) frozen: Option<Range<Instant>>,
    /// How late any one of its timers can be.
    pub(super) lateness: Duration,
    /// The size of the item that it counted its wake-up in.
    pub(super) largest_wake_up: usize,
    pub(super) max_tasks: Option<u64>,
    /// One that was killed has none.
    pub(super) result: Option<Result<Summary, Error>>,
    /// The polls that the service held for it when it returned.
    pub(super) polls_left: usize,
    pub(super) calls: Vec<Record>,
    /// Its sweeps run on this Tokio task, and its tasks in hand on others.
    pub(super) main_task: tokio::task::Id,
    pub(super) runs: Vec<Run>,
    pub(super) metrics: Vec<String>,
}

/// A real task that reached one invocation.
pub(super) struct Held<'a> {
    pub(super) invoked: &'a Invoked,
    pub(super) own: &'a Own,
    pub(super) execution: usize,
    /// Empty, in an activity without groups.
    pub(super) group: String,
    pub(super) received: Instant,
    /// When its handler had stopped and its last call had ended.
    pub(super) freed: Instant,
    /// All but the last could not be called, or asked to wait.
    pub(super) runs: Vec<&'a Run>,
    pub(super) heartbeats: Vec<&'a Record>,
    pub(super) reports: Vec<&'a Record>,
    /// How the service recorded the end of this try.
    pub(super) verdict: Option<&'a Step>,
    pub(super) closed: Option<Instant>,
}

impl Invoked {
    pub(super) fn is_frozen_between(&self, from: Instant, to: Instant) -> bool {
        self.frozen.as_ref().is_some_and(|frozen| from <= frozen.end + ROUNDING && frozen.start <= to)
    }

    pub(super) fn thaws_at(&self, moment: Instant) -> bool {
        self.is_frozen_between(moment, moment)
    }

    /// Whether its timers may be late, so that it has starts to catch up.
    pub(super) fn is_ever_late(&self) -> bool {
        self.frozen.is_some() || !self.lateness.is_zero()
    }

    pub(super) fn met_faults(&self) -> bool {
        self.frozen.is_some() || self.calls.iter().any(|call| call.effect != Effect::Pass)
    }

    pub(super) fn summary(&self) -> Option<&Summary> {
        self.result.as_ref()?.as_ref().map_or_else(Error::summary, Some)
    }

    pub(super) fn polls_of<'a>(&'a self, activity: &'a Arn) -> impl Iterator<Item = &'a Record> {
        self.calls.iter().filter(move |call| call.op == Op::Poll && call.resource.as_ref() == Some(activity))
    }
}

impl Held<'_> {
    pub(super) fn run(&self) -> Option<&Run> {
        self.runs.last().copied()
    }

    /// A task that is revoked leaves its batch, whose call goes on for the others.
    pub(super) fn ran_until(&self) -> Option<Instant> {
        self.run().filter(|_| self.own.batch_size == 0)?.ended
    }

    /// With groups, a task has no slot before its turn, which only the start of its handler shows.
    pub(super) fn got_its_slot(&self) -> Option<Instant> {
        if self.own.groups.is_some() { self.runs.first().map(|run| run.began) } else { Some(self.received) }
    }

    /// A report may outlast the lease, so for the fleet only its first try counts, and only if that went well.
    pub(super) fn left_its_slot(&self) -> Instant {
        let Some(first) = self.reports.first().filter(|call| call.effect != Effect::Pass) else { return self.freed };
        self.ran_until().map_or(first.began, |ended| ended.max(first.began))
    }
}

impl History {
    /// Those of a machine, such as an activity's `work` or its `job`.
    pub(super) fn executions(&self, machine: Arn) -> impl Iterator<Item = (usize, &Execution)> {
        self.model.executions.iter().enumerate().filter(move |(_, execution)| execution.machine.arn == machine)
    }

    /// Those that have sent the activity a task.
    pub(super) fn work_of(&self, own: &Own) -> impl Iterator<Item = (usize, &Execution)> + use<'_> {
        own.work_machines().into_iter().flat_map(|machine| self.executions(machine))
    }

    /// Nothing, if the handler can't read it.
    pub(super) fn input_of(&self, id: usize) -> Option<Input> {
        let stored = self.model.objects.get(&format!("sim/{id}")).map(|object| object.to_string());
        serde_json::from_str(stored.as_deref().unwrap_or(&self.model.executions[id].input)).ok()
    }

    /// Each with its time, for a complaint.
    pub(super) fn steps_of<'a>(&self, execution: &'a Execution) -> Vec<(Duration, &'a Step)> {
        execution.history.iter().map(|(at, step)| (*at - self.began, step)).collect()
    }

    pub(super) fn last_tick(&self) -> Instant {
        self.invocations.iter().map(|invoked| invoked.began).max().unwrap()
    }

    pub(super) fn held_by<'a>(&'a self, invoked: &'a Invoked) -> Vec<Held<'a>> {
        let mut calls = HashMap::<&str, Vec<&Record>>::new();
        for call in invoked.calls.iter().filter(|call| call.op != Op::Poll && call.caller != Some(invoked.main_task)) {
            call.token.as_ref().inspect(|token| calls.entry(token.as_str()).or_default().push(call));
        }
        let mut runs = HashMap::<&str, Vec<&Run>>::new();
        invoked.runs.iter().for_each(|run| runs.entry(run.token.as_str()).or_default().push(run));
        let task = |poll: &'a Record| {
            let token = poll.token.as_ref().filter(|_| poll.op == Op::Poll)?.as_str();
            let (id, tries) = self.model.task_of(token)?;
            let execution = Some(&self.model.executions[id]).filter(|it| it.machine.arn.name().starts_with("work"))?;
            let mut ends = execution.history.split(|(_, step)| matches!(step, Step::Started { .. }));
            let calls = calls.remove(token).unwrap_or_default();
            let (heartbeats, reports) = calls.iter().partition(|call| call.op == Op::Heartbeat);
            let mut task = Held {
                invoked,
                own: invoked.settings.of(poll.resource.as_ref()?),
                execution: id,
                group: group_of(execution),
                received: poll.replied?,
                freed: poll.replied?,
                runs: runs.remove(token).unwrap_or_default(),
                closed: self.closed_at(token),
                heartbeats,
                reports,
                verdict: ends.nth(tries as usize)?.first().map(|(_, step)| step),
            };
            task.freed =
                calls.iter().map(|call| call.ended).chain([task.ran_until()]).flatten().fold(task.freed, Instant::max);
            Some(task)
        };
        invoked.calls.iter().filter_map(task).collect()
    }

    /// When the task with this token was answered, timed out or was stopped.
    pub(super) fn closed_at(&self, token: &str) -> Option<Instant> {
        let (id, tries) = self.model.task_of(token)?;
        let execution = &self.model.executions[id];
        // Each try is a start and an end.
        let mut steps = execution.history.iter().filter(|(_, step)| *step != Step::Scheduled);
        steps.nth(2 * tries as usize - 1).map(|(at, _)| *at).or(ended_at(execution))
    }
}

pub(super) fn group_of(execution: &Execution) -> String {
    let group = execution.input.split_once(r#""group":"#).and_then(|(_, rest)| rest.split(',').next());
    group.unwrap_or_default().to_owned()
}

pub(super) fn ended_at(execution: &Execution) -> Option<Instant> {
    match execution.stage {
        Stage::Ended { at, .. } => Some(at),
        _ => None,
    }
}

pub(in crate::tests) fn most_at_once(spans: impl Iterator<Item = Span>) -> usize {
    let mut changes = Vec::from_iter(spans.filter(|(from, to)| from < to).flat_map(|(from, to)| [(from, 1), (to, -1)]));
    changes.sort();
    changes.iter().fold((0, 0), |(open, most), (_, change)| (open + change, most.max(open + change))).1 as usize
}
