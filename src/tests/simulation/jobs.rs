//! Whatever fails, no more jobs run than the limit, no task starts two, and every slot comes free.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::checks::{Checked, most_at_once, require};
use super::sabotage::Sabotage;
use super::scenario::{pick, transient_fault, up_to};
use crate::drain::Host;
use crate::handler::{Context, Reply};
use crate::lease::{Clock, millis};
use crate::model::{Stop, TaskToken};
use crate::service::Report;
use crate::stand_in::execution::{Ending, Stage, Step};
use crate::tests::job_rig::JobRig;
use crate::tests::network::{ERROR_500, Effect, Network, Op};
use crate::tests::rig::{EPOCH, secs};
use crate::worker::Builder;

/// As docs/long-work.md states it: from a job's end or the last fault, whichever is later.
const SLOT_BOUND: Duration = Duration::from_secs(7 * 60);
const FAULTS_END: Duration = Duration::from_secs(700);
const GIVE_UP: Duration = Duration::from_secs(12_000);
const STEP_SECONDS: u64 = 10;

#[derive(Debug)]
struct Scenario {
    limit: usize,
    /// The handler defers its tasks, and is no machine.
    defers: bool,
    /// Each a share: of calls that are spoiled, of processes that are killed, and of jobs' ends that wake nobody.
    mishaps: f64,
    kills: f64,
    lost_events: f64,
    stops_parents: bool,
    outage: Outage,
    /// Five minutes.
    during: Range<Duration>,
    has_daemon: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outage {
    None,
    OfTheWorker,
    OfTheTable(Effect),
}

impl Scenario {
    fn new(random: &mut Rng) -> Self {
        let table = Outage::OfTheTable(pick(random, [ERROR_500, Effect::LoseRequest, Effect::LoseReply]));
        let outage = pick(random, [Outage::None, Outage::OfTheWorker, table]);
        let start = up_to(random, secs(400));
        Self {
            limit: pick(random, [1, 2, 3, 5]),
            defers: random.u8(..4) == 0,
            mishaps: pick(random, [0.0, 0.0, 0.03, 0.2]),
            kills: pick(random, [0.0, 0.3, 0.9]),
            lost_events: pick(random, [0.0, 0.3, 1.0]),
            stops_parents: random.bool(),
            has_daemon: outage != Outage::OfTheWorker && random.u8(..8) == 0,
            outage,
            during: start..start + secs(300),
        }
    }

    fn effect(&self, op: Op, now: Duration, random: &mut Rng) -> Effect {
        let is_table = matches!(op, Op::TableRead | Op::TableWrite | Op::TableDelete);
        match self.outage {
            Outage::OfTheTable(effect) if is_table && self.during.contains(&now) => effect,
            _ if now >= FAULTS_END || random.f64() >= self.mishaps => Effect::Pass,
            // A start that is held up on its way must still find its slot taken.
            _ if op == Op::StartJob && random.bool() => Effect::Slow(up_to(random, secs(280))),
            _ => transient_fault(random, op),
        }
    }
}

/// The work that a deferred task stands for.
struct Deferral {
    token: TaskToken,
    input: Value,
    began: Instant,
    due: Instant,
    ended: Option<Instant>,
}

struct World {
    scenario: Scenario,
    jobs: JobRig,
    worker: Builder,
    sabotage: Option<Sabotage>,
    deferrals: Arc<Mutex<Vec<Deferral>>>,
}

impl World {
    fn new(scenario: Scenario, sabotage: Option<Sabotage>) -> Self {
        let jobs = JobRig::with_timeout(1_800);
        let deferrals = Arc::<Mutex<Vec<Deferral>>>::default();
        let mut worker = jobs.worker(scenario.limit);
        if scenario.defers {
            let outbox = deferrals.clone();
            worker = worker.state_machine("").count_deferred(true).handler(move |input: Value, context: Context| {
                let began = Instant::now();
                let due = began + Duration::from_secs(input["seconds"].as_u64().unwrap());
                outbox.lock().unwrap().push(Deferral {
                    token: context.token().clone(),
                    input,
                    began,
                    due,
                    ended: None,
                });
                async { Ok(Reply::<()>::Deferred) }
            });
        }
        Self { scenario, jobs, worker, sabotage, deferrals }
    }

    /// One process, with a network and a clock of its own. Says whether it was killed.
    async fn work(self: Arc<Self>, event: Value, is_daemon: bool, mut random: Rng) -> bool {
        let rig = self.jobs.rig.clone();
        let mut plan = self.worker.clone().plan().unwrap();
        let network = Network::new(rig.stack.stand_in.clone(), secs(0.02));
        let mut host = Host {
            service: network.clone(),
            table: Some(network.clone()),
            clock: Clock::Simulated(EPOCH + pick(&mut random, [0, 1_000]), rig.began),
            stop: Stop::default(),
            ..rig.host((!is_daemon).then_some(secs(300)))
        };
        host.backends.executions = Some(network.clone());
        self.sabotage.inspect(|sabotage| sabotage.apply(&mut plan, &mut host));

        // It dies at one of its calls, which arrives or doesn't.
        let mut calls_left = (random.f64() < self.scenario.kills).then(|| random.usize(1..40));
        let death = CancellationToken::new();
        let (world, dying) = (self.clone(), death.clone());
        network.follow(move |op| {
            let now = world.jobs.rig.elapsed();
            if dying.is_cancelled() {
                return Effect::LoseRequest;
            }
            calls_left = calls_left.and_then(|left| left.checked_sub(1));
            if calls_left == Some(0) && now < FAULTS_END {
                dying.cancel();
                return pick(&mut random, [Effect::LoseRequest, Effect::LoseReply]);
            }
            world.scenario.effect(op, now, &mut random)
        });
        let killed = async {
            death.cancelled().await;
            sleep(secs(0.015)).await;
        };
        let event = event.to_string();
        tokio::select! {
            biased;
            () = killed => true,
            _ = plan.invoke(&host, &event) => false,
        }
    }

    /// Answers the deferred tasks that are due, and notes which are closed.
    fn finish_deferrals(&self) {
        for deferral in self.deferrals.lock().unwrap().iter_mut().filter(|it| it.ended.is_none()) {
            if deferral.due <= Instant::now() {
                let report = Report::Success { output: deferral.input.to_string() };
                let _ =
                    self.jobs.rig.stack.stand_in.with(|model, now| model.report(now, deferral.token.as_str(), &report));
            }
            deferral.ended = self.closed_at(deferral.token.as_str());
        }
    }

    fn closed_at(&self, token: &str) -> Option<Instant> {
        self.jobs.rig.stack.stand_in.with(|model, _| {
            let (parent, tries) = model.task_of(token).unwrap();
            let execution = &model.executions[parent];
            // Each try is a start and an end.
            let mut steps = execution.history.iter().filter(|(_, step)| *step != Step::Scheduled);
            match (steps.nth(2 * tries as usize - 1), &execution.stage) {
                (Some((at, _)), _) | (None, Stage::Ended { at, .. }) => Some(*at),
                (None, _) => None,
            }
        })
    }

    /// Each job's execution, its start and its end.
    fn runs(&self) -> Vec<(usize, Instant, Option<Instant>)> {
        let of_machine = self.jobs.jobs().into_iter().map(|job| (job.parent, job.began, job.ended.map(|(at, _)| at)));
        let deferrals = self.deferrals.lock().unwrap();
        let deferred = deferrals.iter().map(|it| (it.input["parent"].as_u64().unwrap() as usize, it.began, it.ended));
        of_machine.chain(deferred).collect()
    }

    /// A slot that is older than the bound must belong to a job that ran within it. A deferred task's job is over
    /// when the task is closed, since nobody knows what a handler did that was killed.
    fn check_slots(&self) -> Checked {
        let rig = &self.jobs.rig;
        if rig.elapsed() < FAULTS_END + SLOT_BOUND {
            return Ok(());
        }
        let since = rig.elapsed() - SLOT_BOUND;
        let is_recent = |ended: Option<Instant>| ended.is_none_or(|at| at >= rig.began + since);
        for (name, _) in self.jobs.slots().into_iter().filter(|(_, taken)| *taken < EPOCH + millis(since)) {
            let item = rig.stack.stand_in.with(|model, _| model.table.get(&format!("job:{name}")));
            let token = item.get("token").and_then(Value::as_str);
            let is_in_use = match self.scenario.defers {
                true => token.is_some_and(|token| is_recent(self.closed_at(token))),
                false => {
                    self.jobs.jobs().into_iter().any(|job| job.name == name && is_recent(job.ended.map(|end| end.0)))
                }
            };
            require!(is_in_use, "a slot stayed taken after its job's end");
        }
        Ok(())
    }

    fn check_history(&self, parents: &[usize], stopped: &BTreeSet<usize>) -> Checked {
        let runs = self.runs();
        let Scenario { limit, mishaps, kills, .. } = self.scenario;
        for parent in parents {
            let history = self.jobs.rig.stack.stand_in.with(|model, _| model.executions[*parent].history.clone());
            let timeouts = history.iter().filter(|(_, step)| *step == Step::TimedOut).count();
            let jobs = runs.iter().filter(|(of, ..)| of == parent).count();
            // A try that fails in any other way has started no job.
            require!(jobs <= 1 + timeouts, "a task started two jobs");
            require!(jobs <= 1 || mishaps > 0.0 || kills > 0.0, "an outage of five minutes restarted a job");
        }
        let spans = runs.iter().map(|(_, began, ended)| (*began, ended.unwrap_or_else(Instant::now)));
        require!(most_at_once(spans) <= limit, "more jobs ran than the limit");
        let is_answered = |parent: &usize| stopped.contains(parent) || self.jobs.has_own_output(*parent);
        require!(parents.iter().all(is_answered), "an execution did not get its job's output");
        require!(runs.iter().all(|(.., ended)| ended.is_some()), "a job outlived its task");
        require!(!self.jobs.items().values().any(|item| item.contains("AAAA")), "a token was left in the table");
        Ok(())
    }
}

/// Returns how many jobs ran, and how many processes were killed.
pub(super) async fn run(seed: u64, sabotage: Option<Sabotage>) -> Result<[usize; 2], String> {
    let mut random = Rng::with_seed(seed);
    let world = Arc::new(World::new(Scenario::new(&mut random), sabotage));
    let World { scenario, jobs, .. } = &*world;
    let with_scenario = |broken: String| format!("{broken}\n{scenario:?}");
    let spread = secs(pick(&mut random, [0, 600]));
    let mut arrivals = Vec::from_iter((0..3 * scenario.limit + 2).map(|_| up_to(&mut random, spread)));
    let longest_job = pick(&mut random, [5, 200, 800]);

    let mut processes = JoinSet::new();
    if scenario.has_daemon {
        processes.spawn(world.clone().work(Value::Null, true, random.fork()));
    }
    let mut parents = Vec::new();
    let mut stopped = BTreeSet::new();
    let mut told = BTreeSet::new();
    for step in 0.. {
        let now = jobs.rig.elapsed();
        let mut events = jobs.new_events(&mut told);
        events.retain(|_| random.f64() >= scenario.lost_events);
        for _ in arrivals.extract_if(.., |at| *at <= now) {
            parents.push(jobs.start(random.u32(..=longest_job)));
            events.push(jobs.rig.wake_event());
        }
        if scenario.stops_parents && now < FAULTS_END && random.u8(..20) == 0 {
            let parent = random.choice(parents.iter().copied()).filter(|it| jobs.rig.ending(*it).is_none());
            stopped.extend(parent.inspect(|parent| jobs.end(*parent, Ending::Aborted)));
        }
        world.finish_deferrals();
        if (step * STEP_SECONDS).is_multiple_of(60) {
            events.push(json!({}));
            world.check_slots().map_err(with_scenario)?;
            let is_over = arrivals.is_empty() && parents.iter().all(|parent| jobs.rig.ending(*parent).is_some());
            // A slow start or write may still be on its way before then.
            if (is_over && now > FAULTS_END + secs(300) && jobs.slots().is_empty()) || now > GIVE_UP {
                break;
            }
        }
        if scenario.outage != Outage::OfTheWorker || !scenario.during.contains(&now) {
            for event in events {
                let (world, own_random, delay) = (world.clone(), random.fork(), up_to(&mut random, secs(0.3)));
                processes.spawn(async move {
                    sleep(delay).await;
                    world.work(event, false, own_random).await
                });
            }
        }
        sleep(Duration::from_secs(STEP_SECONDS)).await;
    }
    let mut kills = 0;
    while let Some(ended) = processes.try_join_next() {
        kills += usize::from(ended.map_err(|panic| with_scenario(panic.to_string()))?);
    }
    world.check_history(&parents, &stopped).map_err(with_scenario)?;
    Ok([world.runs().len(), kills])
}
