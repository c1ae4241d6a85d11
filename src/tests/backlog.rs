//! A backlog under the recommended set-up, drained by one invocation after another.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::rig::{Rig, secs};
use crate::model::states::error_names;
use crate::stand_in::execution::{Ending, Step};
use crate::worker::Builder;

pub(super) const SAMPLE: &str = include_str!("../../statemachines/sample.asl.json");
pub(super) const STARTER: &str = include_str!("../../statemachines/recommended.asl.json");

/// Inputs that all differ.
pub(super) fn numbered(numbers: Range<usize>) -> impl Iterator<Item = Value> {
    numbers.map(|number| json!({"number": number}))
}

/// The machine that `init` writes, with a change to its Task.
pub(super) fn starter_with(change: impl FnOnce(&mut Value)) -> String {
    let mut machine: Value = serde_json::from_str(STARTER).unwrap();
    change(&mut machine["States"]["Work"]);
    machine.to_string()
}

/// The same, without the `Retry` rules that name any of these errors.
pub(super) fn starter_without_rules_for(errors: &[&str]) -> String {
    let names_one = |rule: &Value| error_names(rule).any(|name| errors.contains(&name));
    starter_with(|state| state["Retry"].as_array_mut().unwrap().retain(|rule| !names_one(rule)))
}

pub(super) struct Backlog {
    pub(super) rig: Arc<Rig>,
    pub(super) executions: Vec<usize>,
}

impl Backlog {
    /// On a machine that we ship, with all its timeouts and rules.
    pub(super) fn on(definition: &str, inputs: impl IntoIterator<Item = Value>) -> Self {
        let mut rig = Rig::new();
        let definition = definition.replace("${ActivityArn}", rig.stack.activity.as_str());
        rig.stack.machine = rig.stack.stand_in.add_definition("shipped", &definition).unwrap();
        rig.stack.stand_in.with(|model, _| model.jitter = Some(fastrand::Rng::with_seed(1)));
        let executions = inputs.into_iter().map(|input| rig.start(input)).collect();
        Self { rig: Arc::new(rig), executions }
    }

    pub(super) fn of(count: usize) -> Self {
        Self::on(STARTER, numbered(0..count))
    }

    pub(super) fn add(&mut self, inputs: impl IntoIterator<Item = Value>) {
        self.executions.extend(inputs.into_iter().map(|input| self.rig.start(input)));
    }

    /// Deploys another definition.
    pub(super) fn update(&self, definition: &str) {
        let stack = &self.rig.stack;
        let definition = definition.replace("${ActivityArn}", stack.activity.as_str());
        stack.stand_in.with(|model, now| model.update_machine(now, &stack.machine, &definition)).unwrap();
    }

    /// A table, release mode and watching. Requeue and the breaker come from the machine.
    pub(super) fn worker(&self) -> Builder {
        self.rig.worker().table("limits").watch_arns(self.rig.stack.machine.as_str())
    }

    /// A tick a minute, each in a process of its own, until every execution has ended or this long has passed.
    pub(super) async fn drain(&self, worker: &Builder, longest: Duration) {
        self.drain_until(worker, || self.rig.elapsed() >= longest).await;
    }

    pub(super) async fn drain_until(&self, worker: &Builder, is_enough: impl Fn() -> bool) {
        self.tick_until(worker, || is_enough() || !self.is_running()).await;
    }

    /// Whether or not there is work.
    pub(super) async fn tick_until(&self, worker: &Builder, is_enough: impl Fn() -> bool) {
        self.tick_every(secs(60), worker, is_enough).await;
    }

    /// Each retry is taken as soon as it is due, as by a worker that is always running.
    pub(super) async fn drain_promptly(&self, worker: &Builder, longest: Duration) {
        self.tick_every(secs(2), worker, || self.rig.elapsed() >= longest || !self.is_running()).await;
    }

    async fn tick_every(&self, period: Duration, worker: &Builder, is_enough: impl Fn() -> bool) {
        let mut invocations = JoinSet::new();
        while !is_enough() {
            let (rig, worker) = (self.rig.clone(), worker.clone());
            invocations.spawn(async move { rig.invoke(worker).await.unwrap() });
            sleep(period).await;
        }
        invocations.join_all().await;
    }

    pub(super) fn is_running(&self) -> bool {
        self.rig.stack.stand_in.with(|model, _| model.has_running_execution(&self.rig.stack.machine).unwrap())
    }

    pub(super) fn has_succeeded(&self, execution: usize) -> bool {
        matches!(self.rig.ending(execution), Some(Ending::Succeeded { .. }))
    }

    /// Those that have failed, and those that have not ended.
    pub(super) fn not_succeeded(&self) -> usize {
        self.executions.iter().filter(|execution| !self.has_succeeded(**execution)).count()
    }

    /// When an execution ended, and the error that it failed with.
    pub(super) fn end_of(&self, execution: usize) -> Option<(Duration, Option<String>)> {
        let last_step =
            self.rig.stack.stand_in.with(|model, _| model.executions[execution].history.last().map(|it| it.0));
        let error = match self.rig.ending(execution)? {
            Ending::Failed { error, .. } => Some(error),
            _ => None,
        };
        Some((last_step? - self.rig.began, error))
    }

    /// For each execution that has failed: the second at which each try failed, with an `r` if it was requeued.
    pub(super) fn print_losses(&self) {
        let is_lost = |execution: &&usize| self.end_of(**execution).is_some_and(|(_, error)| error.is_some());
        for execution in self.executions.iter().filter(is_lost) {
            let history = self.rig.stack.stand_in.with(|model, _| model.executions[*execution].history.clone());
            let tries = history.iter().filter_map(|(at, step)| {
                let Step::Failed { error, .. } = step else { return None };
                let mark = if error == "Worker.Requeued" { "r" } else { "" };
                Some(format!("{:.1}{mark}", (*at - self.rig.began).as_secs_f64()))
            });
            println!("execution {execution} was lost: {}", Vec::from_iter(tries).join(" "));
        }
    }

    pub(super) fn timeouts(&self) -> usize {
        self.rig.stack.stand_in.with(|model, _| {
            let steps = self.executions.iter().flat_map(|execution| &model.executions[*execution].history);
            steps.filter(|(_, step)| *step == Step::TimedOut).count()
        })
    }

    /// The most times that one task was requeued, and the times in all.
    pub(super) fn requeues(&self) -> (usize, usize) {
        let is_requeue =
            |(_, step): &&(_, Step)| matches!(step, Step::Failed { error, .. } if error == "Worker.Requeued");
        let counts = self.rig.stack.stand_in.with(|model, _| {
            Vec::from_iter(model.executions.iter().map(|it| it.history.iter().filter(is_requeue).count()))
        });
        (counts.iter().copied().max().unwrap_or(0), counts.iter().sum())
    }
}
