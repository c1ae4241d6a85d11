//! Plays a scenario out: ticks, arrivals, wake-ups and mishaps around the real worker.

use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

use super::handler::{self, Job, Run, Runs};
use super::sabotage::Sabotage;
use super::scenario::{ARRIVALS_END, FAULTS_END, Scenario, pick, up_to};
use crate::cli::local::sample_state;
use crate::lease::Clock;
use crate::model::{Arn, Error, Stop, Summary};
use crate::service::{Report, Service};
use crate::stand_in::model::Model;
use crate::tests::network::{Network, Record};
use crate::tests::rig::{EPOCH, Rig, secs};
use crate::worker::{Activity, Builder};

/// Ticks go on until every execution has ended, or this long.
const LONGEST: Duration = Duration::from_secs(24 * 3_600);

pub(super) struct History {
    pub(super) scenario: Arc<Scenario>,
    pub(super) began: Instant,
    pub(super) model: Model,
    /// The machines whose executions are real work.
    pub(super) machines: Vec<Arn>,
    pub(super) invocations: Vec<Invoked>,
}

pub(super) struct Invoked {
    pub(super) name: String,
    pub(super) deadline: Option<Instant>,
    pub(super) told_to_stop: Option<Instant>,
    pub(super) ended: Instant,
    pub(super) max_tasks: Option<u64>,
    /// One that was killed has none.
    pub(super) result: Option<Result<Summary, Error>>,
    /// The polls that the service held for it when it returned.
    pub(super) polls_left: usize,
    pub(super) calls: Vec<Record>,
    pub(super) runs: Vec<Run>,
    pub(super) metrics: Vec<String>,
}

impl Invoked {
    pub(super) fn summary(&self) -> Option<&Summary> {
        self.result.as_ref()?.as_ref().map_or_else(Error::summary, Some)
    }
}

struct World {
    scenario: Arc<Scenario>,
    sabotage: Option<Sabotage>,
    rig: Rig,
    worker: Builder,
    activities: Vec<Arn>,
    machines: Vec<Arn>,
    background: TaskTracker,
    invocations: Mutex<Vec<Invoked>>,
}

pub(super) async fn run(scenario: Scenario, sabotage: Option<Sabotage>) -> History {
    let mut random = scenario.random.clone();
    let world = Arc::new(World::new(scenario, sabotage));
    for _ in 0..random.u8(4..20) {
        world.background.spawn(world.clone().arrivals(random.fork()));
    }
    for _ in 0..pick(&mut random, [0, 0, 0, 0, 1, 2]) {
        let (world, own, delay) = (world.clone(), random.fork(), up_to(&mut random, secs(600)));
        world.background.clone().spawn(async move { (sleep(delay).await, world.invoke(own, json!({}), None).await) });
    }
    while world.rig.elapsed() < ARRIVALS_END + secs(60) || (world.has_work() && world.rig.elapsed() < LONGEST) {
        let max_tasks = pick(&mut random, [None, None, None, None, None, Some(1), Some(4)]);
        let event = json!({"worker": {"max_tasks": max_tasks, "always_poll": random.u8(..30) == 0}});
        world.background.spawn(world.clone().invoke(random.fork(), event, Some(world.scenario.timeout)));
        if world.scenario.has_mishap(&mut random, world.rig.elapsed()) {
            tokio::spawn(world.clone().steal(random.fork()));
        }
        sleep(secs(60)).await;
    }
    world.background.close();
    tokio::time::timeout(LONGEST, world.background.wait()).await.expect("an invocation never returned");
    History {
        scenario: world.scenario.clone(),
        began: world.rig.began,
        model: world.rig.stack.stand_in.with(|model, _| std::mem::take(model)),
        machines: world.machines.clone(),
        invocations: std::mem::take(&mut world.invocations.lock().unwrap()),
    }
}

impl World {
    fn new(scenario: Scenario, sabotage: Option<Sabotage>) -> Self {
        let rig = Rig::new();
        let stand_in = &rig.stack.stand_in;
        let (activities, mut machines) =
            (Vec::from_iter(scenario.activities.iter().map(|it| it.arn.clone())), Vec::new());
        let mut worker = scenario.worker();
        for (index, activity) in activities.iter().enumerate() {
            machines.push(stand_in.add_machine(&format!("work-{index}"), activity, sample_state().unwrap()).unwrap());
            let release = stand_in.add_release_machine(&format!("release-{index}"), activity).unwrap();
            worker = worker.activity(Activity::new(activity.as_str()).release_arn(release.as_str()));
        }
        let list = |arns: &[Arn]| Vec::from_iter(arns.iter().map(Arn::as_str)).join(",");
        if scenario.watches {
            worker = worker.watch_arns(list(&machines)).wake_gate_arn(rig.gate().as_str());
        }
        let (background, invocations) = (TaskTracker::new(), Mutex::default());
        Self { scenario: Arc::new(scenario), sabotage, rig, worker, activities, machines, background, invocations }
    }

    fn has_work(&self) -> bool {
        self.rig.stack.stand_in.with(|model, _| self.machines.iter().any(|it| model.has_running_execution(it).unwrap()))
    }

    /// One execution, a burst or a stream of them.
    async fn arrivals(self: Arc<Self>, mut random: Rng) {
        sleep(up_to(&mut random, ARRIVALS_END - secs(600))).await;
        let index = random.usize(..self.machines.len());
        let (machine, gap) = (&self.machines[index], secs(pick(&mut random, [0, 0, 1, 25])));
        for _ in 0..pick(&mut random, [1, 1, 3, 20]) {
            let job = json!(Job::random(&mut random, self.scenario.activities[index].task_time));
            let mut input = if random.u8(..50) == 0 { json!("no job") } else { job }.to_string();
            let stand_in = self.rig.stack.stand_in.clone();
            if self.scenario.activities[index].has_bucket && random.bool() {
                let path = format!("sim/{}", random.u64(..));
                let pointer = json!({"@middy-store": format!("s3://{path}")}).to_string();
                stand_in.with(|model, _| model.objects.insert(path, std::mem::replace(&mut input, pointer).into()));
            }
            let id = stand_in.with(|model, now| model.start(now, machine, None, input.into())).unwrap();
            if self.scenario.has_mishap(&mut random, self.rig.elapsed()) {
                let delay = up_to(&mut random, secs(90));
                tokio::spawn(async move { (sleep(delay).await, stand_in.with(|model, now| model.stop(now, id))) });
            }
            if self.scenario.watches {
                self.background.spawn(self.clone().invoke(
                    random.fork(),
                    self.rig.wake_event(),
                    Some(self.scenario.timeout),
                ));
            }
            sleep(up_to(&mut random, gap)).await;
        }
    }

    /// Another worker's poll, which takes whatever comes, markers too.
    async fn steal(self: Arc<Self>, mut random: Rng) {
        sleep(up_to(&mut random, secs(60))).await;
        let stand_in = &self.rig.stack.stand_in;
        if let Ok(Some(task)) = stand_in.poll(random.choice(&self.activities).unwrap(), "thief").await {
            let _ = stand_in.report("", &task.token, &Report::Success { output: "{}".to_owned() }).await;
        }
    }

    /// With no timeout, it is a long-running worker, which is told to stop at some point.
    async fn invoke(self: Arc<Self>, mut random: Rng, event: Value, timeout: Option<Duration>) {
        sleep(up_to(&mut random, secs(2))).await;
        let (scenario, stand_in, epoch) = (self.scenario.clone(), &self.rig.stack.stand_in, self.rig.began);
        let mut mishap_within =
            |longest| scenario.has_mishap(&mut random, epoch.elapsed()).then(|| up_to(&mut random, longest));
        let (kill_after, stop_after) = (mishap_within(timeout.unwrap_or(secs(900))), mishap_within(secs(120)));
        let stop_after = stop_after.or_else(|| timeout.is_none().then(|| up_to(&mut random, FAULTS_END)));

        let (network, runs, stop) =
            (Network::new(stand_in.clone(), scenario.round_trip), Runs::default(), Stop::default());
        let mut worker = self.worker.clone();
        worker.default_handler = Some(handler::handler(runs.clone(), stand_in.clone()));
        let (mut plan, mut invocation) = (worker.plan().unwrap(), self.rig.host(timeout));
        let (name, deadline) = (format!("worker-{:x}", random.u64(..)), invocation.lifetime.deadline());
        let metrics = Arc::new(Mutex::new(Vec::new()));
        let lines = metrics.clone();
        invocation.metrics = Arc::new(move |line| lines.lock().unwrap().push(line.to_owned()));
        (invocation.service, invocation.stop, invocation.id) = (network.clone(), stop.clone(), name.clone());
        invocation.backends.store = Some(network.clone());
        invocation.table = scenario.has_table.then(|| network.clone() as _);
        invocation.clock = Clock::Simulated(EPOCH + pick(&mut random, [0, 1_000]), epoch);
        network.follow(move |op| scenario.effect(&mut random, epoch.elapsed(), op));
        self.sabotage.inspect(|sabotage| sabotage.apply(&mut plan, &mut invocation));

        let after =
            async |delay: Option<Duration>| crate::model::sleep_until_some(delay.map(|it| Instant::now() + it)).await;
        let (mut told_to_stop, text) = (None, event.to_string());
        let stopping = async {
            after(stop_after).await;
            told_to_stop = Some(Instant::now());
            stop.signal();
            pending().await
        };
        // Dropping the invocation is what a kill does.
        let result = tokio::select! {
            biased;
            result = plan.invoke(&invocation, &text) => Some(result),
            () = after(kill_after) => None,
            never = stopping => never,
        };
        let ended = Instant::now();
        let polls_left = stand_in.with(|model, _| {
            model.activities.values().flat_map(|queue| &queue.polls).filter(|poll| poll.worker == name).count()
        });
        // Time for anything that outlives the invocation to show.
        sleep(secs(70)).await;
        let (max_tasks, calls) = (event["worker"]["max_tasks"].as_u64(), network.records());
        let (runs, metrics) = (runs.lock().unwrap().clone(), metrics.lock().unwrap().clone());
        let invoked =
            Invoked { name, deadline, told_to_stop, ended, max_tasks, result, polls_left, calls, runs, metrics };
        self.invocations.lock().unwrap().push(invoked);
    }
}
