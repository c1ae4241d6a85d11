//! A core with no drain around it.

use std::time::Duration;

use tokio::time::Instant;

use crate::admission::core::TaskId;
use crate::admission::lanes::Stage;
use crate::admission::queue::Queue;
use crate::admission::starts::Step;
use crate::admission::{Budget, Core, Fault, Outcome, QueueId, Reason, Refusal, ScopeId, Treatment, Verdict};
use crate::config::{Config, Policy, Settings};
use crate::lease::{BackPressure, Digest, GroupKey, Millis, Now, ScopeState};
use crate::model::Lifetime;

pub(super) const EPOCH: Millis = 1_800_000_000_000;
pub(super) const FIRST: QueueId = QueueId(0);
pub(super) const SECOND: QueueId = QueueId(1);
pub(super) const ACTIVITY: ScopeId = ScopeId::Activity(FIRST);
pub(super) const GROUPS: &[(&str, &str)] = &[("GROUP_KEY", "/tenant"), ("REQUEUE", "true"), ("BREAKER_FAILURES", "10")];

pub(super) struct Bench {
    pub(super) core: Core,
    pub(super) now: Now,
    pub(super) scopes: Vec<ScopeId>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Answer {
    /// With this many tasks in its call, or 0 if another has started it.
    Start(usize),
    /// For this many milliseconds, if that is known.
    Wait(Option<u128>),
    Refused(Refusal),
}

pub(super) fn failed() -> Outcome {
    Outcome::Failed { error: "KeyError".to_owned(), fault: Fault::Other, treatment: Treatment::Counted }
}

pub(super) fn no_credit() -> Outcome {
    Outcome::Failed { error: "QuotaError".to_owned(), fault: Fault::NoCredit, treatment: Treatment::Counted }
}

pub(super) fn told_to_wait(seconds: u64) -> Outcome {
    Outcome::Throttled { wait: Some(Duration::from_secs(seconds)) }
}

pub(super) const THROTTLED: Outcome = Outcome::Throttled { wait: None };

impl Bench {
    /// `settings` are variables without `WORKER_`. Each of the queues has them, and all are under any named limit.
    pub(super) fn new(queues: usize, settings: &[(&str, &str)]) -> Self {
        Self::at(Now { instant: Instant::now(), wall: EPOCH }, queues, settings)
    }

    pub(super) fn at(now: Now, queues: usize, settings: &[(&str, &str)]) -> Self {
        let arn = |queue| format!("arn:aws:states:us-east-1:123456789012:activity:queue-{queue}");
        let mut all =
            Settings::from_iter(settings.iter().map(|(name, value)| (format!("WORKER_{name}"), value.to_string())));
        all.insert("WORKER_ACTIVITY_ARN".to_owned(), Vec::from_iter((0..queues).map(arn)).join(","));
        let (config, problems) = Config::read(&all, &[]);
        assert_eq!(problems, [""; 0]);
        let (mut core, mut scopes) = (Core::default(), Vec::new());
        for spec in &config.activities {
            let budget = Budget::new(spec, config.reserve, Lifetime::LongRunning);
            let queue = core.add_queue(spec.clone().into(), budget, u64::MAX, now);
            core.apply_policy(queue, &Policy::new(spec, None));
            scopes.push(queue.into());
        }
        scopes.extend(config.limits.iter().filter_map(|limit| core.add_named_limit(limit, now)));
        Self { core, now, scopes }
    }

    /// One activity with groups, requeue and a breaker, unless the settings say otherwise.
    pub(super) fn with_groups(settings: &[(&str, &str)]) -> Self {
        Self::new(1, &[GROUPS, settings].concat())
    }

    pub(super) fn queue(&mut self) -> &mut Queue {
        self.core.queue_mut(FIRST)
    }

    pub(super) fn state(&mut self) -> &mut ScopeState {
        &mut self.queue().limiter.state
    }

    pub(super) fn state_of(&mut self, group: &str) -> &ScopeState {
        &self.queue().groups.get(Digest::of(group)).limiter.state
    }

    pub(super) fn stored(&self) -> BackPressure {
        self.core.to_stored(ACTIVITY, self.now)
    }

    /// An operator's command, on an item that this worker last saw as `base`.
    pub(super) fn command(&mut self, base: &BackPressure, edit: impl FnOnce(&mut BackPressure, Millis)) {
        let mut theirs = base.clone();
        edit(&mut theirs, self.now.wall);
        self.core.merge(ACTIVITY, base, &theirs, self.now);
    }

    /// Lets time pass, and then does what a drain does before it grants slots.
    pub(super) fn pass(&mut self, millis: Millis) {
        self.now = Now { instant: self.now.instant + Duration::from_millis(millis), wall: self.now.wall + millis };
        self.scopes.iter().for_each(|scope| _ = self.core.refresh(*scope, self.now));
        self.core.requeue_surplus(FIRST, true, self.now);
    }

    pub(super) fn in_millis(&self, moment: Option<Instant>) -> Option<u128> {
        moment.map(|at| (at - self.now.instant).as_millis())
    }

    pub(super) fn why_no_poll(&self, queue: QueueId) -> Option<Reason> {
        self.core.check_poll(queue, self.now).err().map(|blocked| blocked.reason)
    }

    pub(super) fn pause(&self) -> Option<Millis> {
        self.core.state(FIRST, self.now).pause.map(|pause| pause.end() - self.now.wall)
    }

    /// A poll that was open already brings a task. Without an `input`, it has one of its own.
    pub(super) fn arrive(
        &mut self,
        queue: QueueId,
        input: Option<&str>,
        group: Option<&str>,
        bytes: usize,
    ) -> (TaskId, Option<Refusal>) {
        let own_input = format!("{queue:?} {}", self.core.queue(queue).received);
        self.core.queue_mut(queue).polls += 1;
        self.core.receive(
            queue,
            Digest::of(input.unwrap_or(&own_input)),
            group.map(GroupKey::of).as_ref(),
            bytes,
            self.now,
        )
    }

    /// A poll opens and brings a task, which gets ready.
    #[track_caller]
    pub(super) fn claim(&mut self, queue: QueueId, input: Option<&str>) -> TaskId {
        assert_eq!(self.why_no_poll(queue), None);
        let (task, _) = self.arrive(queue, input, None, 10);
        self.core.mark_ready(task, 10, self.now);
        task
    }

    pub(super) fn ask(&mut self, task: TaskId) -> Answer {
        self.ask_until(task, None)
    }

    pub(super) fn ask_until(&mut self, task: TaskId, latest: Option<Instant>) -> Answer {
        self.core.mark_ready(task, 10, self.now);
        match self.core.ask_to_start(task, latest, true, self.now) {
            Step::Go((_, tasks)) => Answer::Start(tasks.len()),
            Step::Wait { until, .. } => Answer::Wait(self.in_millis(until)),
            Step::Refuse(refusal) => Answer::Refused(refusal),
        }
    }

    #[track_caller]
    pub(super) fn start(&mut self, queue: QueueId, input: Option<&str>) -> TaskId {
        let task = self.claim(queue, input);
        assert_eq!(self.ask(task), Answer::Start(1));
        task
    }

    pub(super) fn end(&mut self, task: TaskId, outcome: &Outcome) -> Verdict {
        let verdict = self.core.finish(task, outcome, None, self.now);
        self.core.leave(task, self.now);
        verdict
    }

    #[track_caller]
    pub(super) fn run(&mut self, input: Option<&str>, outcome: &Outcome) -> Verdict {
        let task = self.start(FIRST, input);
        self.end(task, outcome)
    }

    /// A task of this group joins its lane.
    pub(super) fn enqueue(&mut self, group: &str) -> TaskId {
        self.arrive(FIRST, None, Some(group), 10).0
    }

    pub(super) fn enqueue_many(&mut self, group: &str, count: usize) -> Vec<TaskId> {
        (0..count).map(|_| self.enqueue(group)).collect()
    }

    /// Grants the next slots, and says which of these tasks have got one.
    pub(super) fn grant(&mut self, among: &[TaskId]) -> Vec<usize> {
        let has_slot = |bench: &Self, task: &TaskId| matches!(bench.stage(*task), Stage::Preparing);
        let before = Vec::from_iter(among.iter().map(|task| has_slot(self, task)));
        if let Ok(Some(grant)) = self.core.next_grant(FIRST, self.now) {
            self.core.grant(FIRST, grant, self.now);
        }
        (0..among.len()).filter(|index| has_slot(self, &among[*index]) && !before[*index]).collect()
    }

    #[track_caller]
    pub(super) fn start_for(&mut self, group: &str) -> TaskId {
        let task = self.enqueue(group);
        assert_eq!(self.grant(&[task]), [0], "{group} should get a slot");
        assert_eq!(self.ask(task), Answer::Start(1));
        task
    }

    /// Takes a millisecond, so that calls have different times in the table too.
    #[track_caller]
    pub(super) fn run_for(&mut self, group: &str, outcome: &Outcome) -> Verdict {
        let task = self.start_for(group);
        self.pass(1);
        self.end(task, outcome)
    }

    fn stage(&self, task: TaskId) -> Stage {
        self.core.queue(task.queue).lanes.stage(task.number)
    }

    pub(super) fn refusal(&self, task: TaskId) -> Option<Refusal> {
        if let Stage::Refused(refusal) = self.stage(task) { Some(refusal) } else { None }
    }

    /// How many of these still wait in their lanes.
    pub(super) fn queued(&self, tasks: &[TaskId]) -> usize {
        tasks.iter().filter(|task| matches!(self.stage(**task), Stage::Queued { .. })).count()
    }
}
