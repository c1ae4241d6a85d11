//! Step Functions as the stand-in models it. It does no I/O: the caller brings the time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::definition::Definition;
use super::execution::{Ending, Execution, Machine, Stage, Step};
use super::flow::Reached;
use super::items::Items;
use super::refusal::Refusal;
use crate::lease::Clock;
use crate::model::states::TIMEOUT;
use crate::model::{
    Arn, MAX_CAUSE_BYTES, MAX_ERROR_BYTES, MAX_PAYLOAD_BYTES, MAX_TOKEN_BYTES, MAX_WORKER_NAME_BYTES, TaskToken,
    is_name,
};
use crate::service::{Report, Task};

const POLL_HOLD: Duration = Duration::from_secs(60);
const MAX_POLLS: usize = 1_000;
pub(super) const MAX_PAGE: usize = 1_000;
/// Tokens are long, and hold the characters of Base64 that a URL would mangle.
const TOKEN_PADDING: usize = 600;

#[derive(Default)]
pub(crate) struct Model {
    pub(crate) activities: BTreeMap<Arn, Queue>,
    pub(crate) machines: BTreeMap<Arn, Arc<Machine>>,
    pub(crate) executions: Vec<Execution>,
    pub(crate) table: Items,
    /// S3's objects, by `bucket/key`.
    pub(crate) objects: HashMap<String, Arc<str>>,
    /// Without it, a `Retry` always takes its longest pause, so that a test goes the same way each time.
    pub(crate) jitter: Option<fastrand::Rng>,
    /// A listing may give fewer executions at a time than its caller asks for.
    pub(crate) longest_page: Option<usize>,
    /// For the dates in its replies.
    pub(crate) clock: Clock,
    ids: HashMap<String, usize>,
    timers: BinaryHeap<Reverse<(Instant, Timer)>>,
}

#[derive(Default)]
pub(crate) struct Queue {
    waiting: VecDeque<usize>,
    /// Oldest first. A poll stays here even if its client has left.
    pub(crate) polls: VecDeque<OpenPoll>,
}

pub(crate) struct OpenPoll {
    until: Instant,
    pub(crate) worker: String,
    reply: oneshot::Sender<Task>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Poll(Arn),
    Task(usize),
    Retry(usize),
    Execution(usize),
    Wait(usize),
}

impl Model {
    pub(crate) fn next_timer(&self) -> Option<Instant> {
        self.timers.peek().map(|Reverse((at, _))| *at)
    }

    /// Lets everything happen that is due by `now`.
    pub(crate) fn advance(&mut self, now: Instant) {
        while self.next_timer().is_some_and(|at| at <= now) {
            let Some(Reverse((at, timer))) = self.timers.pop() else { return };
            match timer {
                Timer::Poll(activity) => self.queue(&activity).polls.retain(|poll| poll.until > at),
                Timer::Task(id) if self.executions[id].expiry() == Some(at) => {
                    self.fail(at, id, Step::TimedOut, TIMEOUT, "");
                }
                Timer::Retry(id) if self.executions[id].stage == Stage::AwaitingRetry => self.schedule(at, id),
                Timer::Execution(id) if self.executions[id].deadline == Some(at) => {
                    self.executions[id].end(at, Ending::TimedOut)
                }
                Timer::Wait(id) => {
                    if let Stage::Waiting { ending } = self.executions[id].stage.clone() {
                        self.executions[id].end(at, ending);
                    }
                }
                Timer::Task(_) | Timer::Retry(_) | Timer::Execution(_) => {}
            }
        }
    }

    pub(crate) fn create_activity(&mut self, activity: &Arn) {
        self.queue(activity);
    }

    pub(crate) fn create_machine(&mut self, now: Instant, arn: &Arn, source: &str) -> Result<(), Refusal> {
        let definition = Definition::parse(source)?;
        if self.machines.get(arn).is_some_and(|machine| machine.source != source) {
            return Err(Refusal::new("StateMachineAlreadyExists", format!("{arn} has another definition")));
        }
        if let Some(task) = &definition.task {
            self.require_activity(&task.activity)?;
        }
        let (source, users_state) = (source.to_owned(), Value::Null);
        let machine = Machine { arn: arn.clone(), definition, source, revision: 0, updated: now, users_state };
        self.machines.insert(arn.clone(), Arc::new(machine));
        Ok(())
    }

    /// Gives a machine that has no execution yet another text than the one that it runs.
    pub(crate) fn describe_as(&mut self, arn: &Arn, source: String, users_state: Value) {
        let machine = self.unused_machine(arn);
        (machine.source, machine.users_state) = (source, users_state);
    }

    /// An execution that is running keeps the definition that it started with.
    pub(crate) fn update_machine(&mut self, now: Instant, arn: &Arn, source: &str) -> Result<(), Refusal> {
        let old = self.machine(arn)?.clone();
        self.machines.remove(arn);
        self.create_machine(now, arn, source).inspect_err(|_| drop(self.machines.insert(arn.clone(), old.clone())))?;
        self.unused_machine(arn).revision = old.revision + 1;
        Ok(())
    }

    fn unused_machine(&mut self, arn: &Arn) -> &mut Machine {
        self.machines.get_mut(arn).and_then(Arc::get_mut).expect("the machine should exist, and have no execution")
    }

    pub(crate) fn require_activity(&self, arn: &Arn) -> Result<(), Refusal> {
        let missing = || Refusal::new("ActivityDoesNotExist", format!("there is no activity {arn}"));
        self.activities.get(arn).map(drop).ok_or_else(missing)
    }

    pub(crate) fn machine(&self, arn: &Arn) -> Result<&Arc<Machine>, Refusal> {
        let missing = || Refusal::new("StateMachineDoesNotExist", format!("there is no state machine {arn}"));
        self.machines.get(arn).ok_or_else(missing)
    }

    pub(crate) fn has_running_execution(&self, machine: &Arn) -> Result<bool, Refusal> {
        let machine = self.machine(machine)?;
        let is_running = |execution: &Execution| execution.ending().is_none() && execution.machine.arn == machine.arn;
        Ok(self.executions.iter().rev().any(is_running))
    }

    /// One page of the machine's executions that are `wanted`, newest first, and the token of the next page.
    pub(super) fn list(
        &self,
        machine: &Arn,
        page: Option<&str>,
        size: usize,
        wanted: impl Fn(&Execution) -> bool,
    ) -> Result<(Vec<&Execution>, Option<String>), Refusal> {
        self.machine(machine)?;
        let first = page.map_or(Ok((u128::MAX, 0)), serde_json::from_str::<(u128, usize)>);
        let first = first.map_err(|_| Refusal::new("InvalidToken", "not a page token"))?;
        let found = self.executions.iter().enumerate().filter(|(_, it)| it.machine.arn == *machine && wanted(it));
        // As on AWS, an execution's place is set by its end, or else by its start.
        let places = found.map(|(id, it)| ((it.latest_change() - self.executions[0].began).as_nanos(), id));
        let mut places = Vec::from_iter(places.filter(|place| *place <= first));
        places.sort_unstable();
        let mut newest_first = places.into_iter().rev();
        let size = size.min(self.longest_page.unwrap_or(MAX_PAGE));
        let page = newest_first.by_ref().take(size).map(|(_, id)| &self.executions[id]).collect();
        Ok((page, newest_first.next().map(|(time, id)| format!("[{time},{id}]"))))
    }

    pub(crate) fn execution_id(&self, arn: &str) -> Result<usize, Refusal> {
        let missing = || Refusal::new("ExecutionDoesNotExist", format!("there is no execution {arn}"));
        self.ids.get(arn).copied().ok_or_else(missing)
    }

    pub(crate) fn start(
        &mut self,
        now: Instant,
        machine: &Arn,
        name: Option<&str>,
        input: Arc<str>,
    ) -> Result<usize, Refusal> {
        self.start_revision(now, self.machine(machine)?.clone(), name, input)
    }

    /// As through an alias that leads to this version.
    #[cfg(all(test, feature = "cli"))]
    pub(crate) fn start_version(&mut self, now: Instant, version: Arc<Machine>, input: &str) -> Result<usize, Refusal> {
        let id = self.start_revision(now, version, None, input.into())?;
        self.executions[id].is_on_version = true;
        Ok(id)
    }

    fn start_revision(
        &mut self,
        now: Instant,
        machine: Arc<Machine>,
        name: Option<&str>,
        input: Arc<str>,
    ) -> Result<usize, Refusal> {
        Refusal::if_longer("input", &input, MAX_PAYLOAD_BYTES)?;
        Refusal::unless_json("InvalidExecutionInput", &input)?;
        let id = self.executions.len();
        let name = name.map_or_else(|| format!("00000000-0000-4000-8000-{id:012}"), str::to_owned);
        if !is_name(&name) {
            return Err(Refusal::new("InvalidName", format!("{name:?} is not a valid name")));
        }
        let arn = machine.arn.execution(&name);
        if let Ok(id) = self.execution_id(&arn) {
            let is_repeat = self.executions[id].ending().is_none() && self.executions[id].input == input;
            return if is_repeat { Ok(id) } else { Err(Refusal::new("ExecutionAlreadyExists", arn)) };
        }
        self.ids.insert(arn.clone(), id);
        let deadline = machine.definition.timeout.map(|limit| now + limit);
        self.set_timer(deadline, Timer::Execution(id));
        let retries = vec![0; machine.definition.task.as_ref().map_or(0, |task| task.retry.len())];
        let (stage, history) = (Stage::Queued, Vec::new());
        // A long queue holds one input many times.
        let shared = |changed: String| if *changed == *input { input.clone() } else { changed.into() };
        let (state_input, task_input, ending) =
            match machine.definition.flow.run(&machine.definition.start_at, &input, &arn) {
                Reached::Task { state_input, task_input } => (shared(state_input), shared(task_input), None),
                Reached::End { ending, after } => (input.clone(), input.clone(), Some((ending, after))),
            };
        self.executions.push(Execution {
            arn,
            machine,
            is_on_version: false,
            input,
            state_input,
            task_input,
            began: now,
            deadline,
            stage,
            history,
            heartbeats: 0,
            tries: 0,
            retries,
        });
        match ending {
            Some((ending, Duration::ZERO)) => self.executions[id].end(now, ending),
            Some((ending, after)) => {
                self.executions[id].stage = Stage::Waiting { ending };
                self.set_timer(Some(now + after), Timer::Wait(id));
            }
            None => self.schedule(now, id),
        }
        Ok(id)
    }

    pub(crate) fn stop(&mut self, now: Instant, id: usize) {
        self.executions[id].end(now, Ending::Aborted);
    }

    /// Schedules its task again, with all its retries and the machine's whole timeout. One that has failed in another
    /// state would only fail there again.
    pub(crate) fn redrive(&mut self, now: Instant, id: usize) -> Result<(), Refusal> {
        let execution = &mut self.executions[id];
        let has_left_its_task = match execution.ending() {
            None | Some(Ending::Succeeded { .. }) => {
                return Err(Refusal::new("ExecutionNotRedrivable", "the execution is running or has succeeded"));
            }
            Some(_) => matches!(execution.history.last(), None | Some((_, Step::Succeeded))),
        };
        if has_left_its_task || execution.has_entered_fail_state() {
            return Ok(());
        }
        execution.retries.fill(0);
        execution.deadline = execution.machine.definition.timeout.map(|limit| now + limit);
        self.set_timer(self.executions[id].deadline, Timer::Execution(id));
        self.schedule(now, id);
        Ok(())
    }

    /// Opens a poll. Its channel closes if it ends empty.
    pub(crate) fn poll(
        &mut self,
        now: Instant,
        activity: &Arn,
        worker: &str,
    ) -> Result<oneshot::Receiver<Task>, Refusal> {
        self.require_activity(activity)?;
        Refusal::if_longer("workerName", worker, MAX_WORKER_NAME_BYTES)?;
        let polls = &mut self.queue(activity).polls;
        if polls.len() >= MAX_POLLS {
            return Err(Refusal::new("ActivityWorkerLimitExceeded", "the activity has 1,000 open polls"));
        }
        let (reply, receiver) = oneshot::channel();
        polls.push_back(OpenPoll { until: now + POLL_HOLD, worker: worker.to_owned(), reply });
        self.dispatch(now, activity);
        let is_held = !self.queue(activity).polls.is_empty();
        self.set_timer(is_held.then_some(now + POLL_HOLD), Timer::Poll(activity.clone()));
        Ok(receiver)
    }

    pub(crate) fn heartbeat(&mut self, now: Instant, token: &str) -> Result<(), Refusal> {
        let id = self.open_task(token)?;
        let execution = &mut self.executions[id];
        if let Stage::Started { last_heartbeat, .. } = &mut execution.stage {
            *last_heartbeat = now;
        }
        execution.heartbeats += 1;
        self.set_timer(self.executions[id].expiry(), Timer::Task(id));
        Ok(())
    }

    pub(crate) fn report(&mut self, now: Instant, token: &str, report: &Report) -> Result<(), Refusal> {
        let (error, cause) = match report {
            Report::Success { output } => {
                Refusal::if_longer("output", output, MAX_PAYLOAD_BYTES)?;
                Refusal::unless_json("InvalidOutput", output)?;
                let id = self.open_task(token)?;
                self.executions[id].history.push((now, Step::Succeeded));
                let ending = self.executions[id].after_success(output.clone());
                self.executions[id].end(now, ending);
                return Ok(());
            }
            Report::Failure { error, cause } => (error.as_str(), cause.as_str()),
            Report::BareFailure => ("", ""),
        };
        Refusal::if_longer("error", error, MAX_ERROR_BYTES)?;
        Refusal::if_longer("cause", cause, MAX_CAUSE_BYTES)?;
        let id = self.open_task(token)?;
        self.fail(now, id, Step::Failed { error: error.to_owned(), cause: cause.to_owned() }, error, cause);
        Ok(())
    }

    /// The execution that `token` belongs to, and which of its tries.
    pub(crate) fn task_of(&self, token: &str) -> Option<(usize, u32)> {
        let (id, tries) = token.strip_suffix("==")?.split_once('/')?.0.split_once('+')?;
        let (id, tries) = (id.parse().ok()?, tries.parse().ok()?);
        let execution: &Execution = self.executions.get(id)?;
        (tries <= execution.tries && token == make_token(id, tries)).then_some((id, tries))
    }

    fn open_task(&self, token: &str) -> Result<usize, Refusal> {
        Refusal::if_longer("taskToken", token, MAX_TOKEN_BYTES)?;
        let (id, tries) = self.task_of(token).ok_or_else(|| Refusal::new("InvalidToken", "no task has this token"))?;
        let execution = &self.executions[id];
        let is_open = tries == execution.tries && matches!(execution.stage, Stage::Started { .. });
        is_open.then_some(id).ok_or_else(|| Refusal::new("TaskTimedOut", "the task is closed"))
    }

    fn queue(&mut self, activity: &Arn) -> &mut Queue {
        self.activities.entry(activity.clone()).or_default()
    }

    fn set_timer(&mut self, at: Option<Instant>, timer: Timer) {
        self.timers.extend(at.map(|at| Reverse((at, timer))));
    }

    fn schedule(&mut self, now: Instant, id: usize) {
        let execution = &mut self.executions[id];
        let Some(activity) = execution.machine.definition.task.as_ref().map(|task| task.activity.clone()) else {
            unreachable!("only a machine with a Task reaches one")
        };
        execution.stage = Stage::Queued;
        execution.history.push((now, Step::Scheduled));
        self.queue(&activity).waiting.push_back(id);
        self.dispatch(now, &activity);
    }

    fn dispatch(&mut self, now: Instant, activity: &Arn) {
        while !self.queue(activity).polls.is_empty() {
            let Some(id) = self.queue(activity).waiting.pop_front() else { return };
            if self.executions[id].stage != Stage::Queued {
                continue;
            }
            let Some(OpenPoll { worker, reply, .. }) = self.queue(activity).polls.pop_front() else { return };
            let execution = &mut self.executions[id];
            execution.tries += 1;
            execution.stage = Stage::Started { at: now, last_heartbeat: now };
            execution.history.push((now, Step::Started { worker }));
            let token = TaskToken::new(make_token(id, execution.tries));
            // The harsh rule: the task counts as started even if the poll's client has left.
            let _ = reply.send(Task { token, input: execution.task_input.to_string() });
            self.set_timer(self.executions[id].expiry(), Timer::Task(id));
        }
    }

    fn fail(&mut self, now: Instant, id: usize, step: Step, error: &str, cause: &str) {
        self.executions[id].history.push((now, step));
        let retry = self.executions[id].fail(now, error, cause, self.jitter.as_mut());
        self.set_timer(retry, Timer::Retry(id));
    }
}

fn make_token(id: usize, tries: u32) -> String {
    format!("{id}+{tries}/{}==", "A".repeat(TOKEN_PADDING))
}
