//! Plays a scenario out: ticks, arrivals, wake-ups, commands and mishaps around the real worker.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::TaskTracker;

use super::handler::{Input, RELEASES_ERROR, THROTTLED};
use super::history::{History, IndexSample, Invoked};
use super::incidents::{Incident, Kind};
use super::random::{one_in, pick, up_to};
use super::sabotage::Sabotage;
use super::scenario::{ARRIVALS_END, BadRelease, Load, Scenario, Trouble};
use super::settings::{Own, Work};
use crate::jobs::Index;
use crate::lease::stored;
use crate::model::Arn;
use crate::service::{Report, Service};
use crate::stand_in::execution::Ending;
use crate::tests::job_rig::failed;
use crate::tests::remote::Remote;
use crate::tests::rig::{EPOCH, Rig, secs};

/// Ticks go on until every execution has ended, or until none has for this long. That is over 20 starts at the
/// slowest rate.
const LONGEST_STANDSTILL: Duration = Duration::from_secs(6 * 3_600);
/// How often jobs are looked at.
pub(super) const JOB_STEP: Duration = Duration::from_secs(10);

pub(super) struct World {
    pub(super) scenario: Arc<Scenario>,
    pub(super) sabotage: Option<Sabotage>,
    pub(super) rig: Rig,
    pub(super) vendor: Option<Arc<Remote>>,
    pub(super) invocations: Mutex<Vec<Invoked>>,
    background: TaskTracker,
    /// The executions that have to end. One whose input always throws may be held for good.
    pub(super) awaited: Mutex<Vec<usize>>,
    last_ending: Mutex<Instant>,
    /// How many executions each activity has been offered.
    pub(super) started: Mutex<BTreeMap<Arn, usize>>,
    indexes: Mutex<Vec<IndexSample>>,
}

pub(super) async fn run(scenario: Scenario, sabotage: Option<Sabotage>) -> History {
    let mut random = scenario.random.clone();
    let world = Arc::new(World::new(scenario, sabotage));
    let World { scenario, background, rig, .. } = &*world;
    if scenario.load == Load::Sustained {
        background.spawn(world.clone().sustained_load(random.fork()));
    } else {
        background.spawn(world.clone().rush(random.fork()));
        for _ in 0..random.u8(4..16) {
            background.spawn(world.clone().arrivals(random.fork()));
        }
    }
    for _ in 0..scenario.daemons {
        let delay = up_to(&mut random, secs(600));
        background.spawn(world.clone().invoke(random.fork(), delay, json!({}), None, None));
    }
    for incident in scenario.incidents.clone() {
        background.spawn(world.clone().strike(random.fork(), incident));
    }
    if let Some(release) = scenario.bad_release.clone() {
        background.spawn(world.clone().backlog(random.fork(), release));
    }
    if let Some(at) = scenario.killer {
        background.spawn(world.clone().killer(random.clone(), at));
    }
    background.spawn(world.clone().operate());
    background.spawn(world.clone().update_definition());
    let watching = scenario.settings().has_jobs().then(|| tokio::spawn(world.clone().watch_jobs(random.fork())));
    while world.has_work() || rig.elapsed() < ARRIVALS_END + secs(60) {
        let max_tasks = pick(&mut random, [None, None, None, None, None, Some(1), Some(4)]);
        let max_tasks = max_tasks.filter(|_| scenario.load == Load::Mixed);
        let tick = json!({"worker": {"max_tasks": max_tasks, "always_poll": one_in(&mut random, 30)}});
        world.send(&mut random, tick);
        if scenario.has_mishap(&mut random, rig.elapsed()) {
            tokio::spawn(world.clone().steal(random.fork()));
        }
        sleep(secs(60)).await;
    }
    watching.inspect(|watching| watching.abort());
    background.close();
    tokio::time::timeout(LONGEST_STANDSTILL, background.wait()).await.expect("an invocation never returned");
    History {
        scenario: scenario.clone(),
        began: rig.began,
        ended: Instant::now(),
        model: rig.stack.stand_in.with(|model, _| std::mem::take(model)),
        invocations: std::mem::take(&mut world.invocations.lock().unwrap()),
        vendors_calls: world.vendor.as_ref().map(|vendor| vendor.since(rig.began)).unwrap_or_default(),
        indexes: std::mem::take(&mut world.indexes.lock().unwrap()),
    }
}

impl World {
    fn new(scenario: Scenario, sabotage: Option<Sabotage>) -> Self {
        let rig = Rig::new();
        let stand_in = &rig.stack.stand_in;
        stand_in.with(|model, _| {
            model.jitter = Some(scenario.random.clone());
            model.longest_page = Some(scenario.page_size);
        });
        let job =
            json!({"StartAt": "Job", "States": {"Job": {"Type": "Wait", "SecondsPath": "$.seconds", "End": true}}});
        for own in &scenario.settings().activities {
            own.definitions.create_machines(stand_in, own);
            stand_in.add_release_machine(own.machine("release").name(), &own.arn).unwrap();
            stand_in.add_definition(own.machine("job").name(), &job.to_string()).unwrap();
        }
        Self {
            vendor: scenario.vendor.map(|habits| Remote::new(habits, scenario.random.get_seed())),
            scenario: Arc::new(scenario),
            sabotage,
            rig,
            invocations: Mutex::default(),
            background: TaskTracker::new(),
            awaited: Mutex::default(),
            last_ending: Mutex::new(Instant::now()),
            started: Mutex::default(),
            indexes: Mutex::default(),
        }
    }

    pub(super) fn activities(&self) -> &[Own] {
        &self.scenario.settings().activities
    }

    fn index_of(&self, own: &Own) -> Index {
        stored::read(self.rig.stack.stand_in.with(|model, _| model.table.get(&Index::id(&own.arn)))).unwrap()
    }

    fn has_work(&self) -> bool {
        let mut awaited = self.awaited.lock().unwrap();
        let mut last_ending = self.last_ending.lock().unwrap();
        if awaited.extract_if(.., |execution| self.rig.ending(*execution).is_some()).count() > 0 {
            *last_ending = Instant::now();
        }
        if last_ending.elapsed() > LONGEST_STANDSTILL {
            return false;
        }
        // A job that is never freed has shown after an hour.
        let is_recent = |since: &u64| since + 3_600_000 > EPOCH + self.rig.elapsed().as_millis() as u64;
        !awaited.is_empty() || self.activities().iter().any(|own| self.index_of(own).jobs.values().any(is_recent))
    }

    /// An event for the worker, which arrives within two seconds.
    pub(super) fn send(self: &Arc<Self>, random: &mut Rng, event: Value) {
        let is_down = |it: &Incident| it.kind == Kind::NoInvocations && it.span.contains(&self.rig.elapsed());
        if !self.scenario.incidents.iter().any(is_down) {
            let (delay, timeout) = (up_to(random, secs(2)), Some(self.scenario.timeout));
            self.background.spawn(self.clone().invoke(random.fork(), delay, event, timeout, None));
        }
    }

    /// Keeps every queue busy around an incident, and starts the long-running worker that it is about.
    async fn strike(self: Arc<Self>, mut random: Rng, incident: Incident) {
        sleep(incident.span.start.saturating_sub(secs(70))).await;
        if matches!(incident.kind, Kind::Freeze | Kind::CannotPoll(_)) {
            let delay = up_to(&mut random, secs(2));
            self.background.spawn(self.clone().invoke(random.fork(), delay, json!({}), None, Some(incident.clone())));
        }
        while self.rig.elapsed() < incident.span.end + secs(60) {
            for own in self.activities() {
                let input = Input { seconds: random.u64(1..60), ..Input::sound(&mut random, own) };
                self.start(&mut random, own, input);
            }
            sleep(up_to(&mut random, secs(30))).await;
        }
    }

    async fn operate(self: Arc<Self>) {
        for command in &self.scenario.commands {
            sleep_until(self.rig.began + command.at).await;
            self.rig.edit_item(&command.id, |item| command.apply(&mut item.back_pressure));
        }
    }

    async fn update_definition(self: Arc<Self>) {
        let own = &self.activities()[0];
        let Some((at, definition)) = own.definitions.update(own) else { return };
        sleep(at).await;
        self.rig
            .stack
            .stand_in
            .with(|model, now| model.update_machine(now, &own.machine("work"), &definition))
            .unwrap();
    }

    /// Another worker's poll, which takes whatever comes, markers too.
    async fn steal(self: Arc<Self>, mut random: Rng) {
        sleep(up_to(&mut random, secs(60))).await;
        let stand_in = &self.rig.stack.stand_in;
        if let Ok(Some(task)) = stand_in.poll(&random.choice(self.activities()).unwrap().arn, "thief").await {
            let _ = stand_in.report("", &task.token, &Report::Success { output: "{}".to_owned() }).await;
        }
    }

    /// Fails the jobs of a bad release, sends the events of jobs' ends, and notes which jobs have slots.
    async fn watch_jobs(self: Arc<Self>, mut random: Rng) {
        let mut open = BTreeSet::new();
        let mut seen = 0;
        loop {
            self.fail_short_jobs_until_next_step(seen).await;
            let events = self.rig.stack.stand_in.with(|model, now| {
                let new = seen..model.executions.len();
                seen = new.end;
                open.extend(new.filter(|id| model.executions[*id].machine.arn.name().starts_with("job")));
                let mut events = Vec::new();
                open.retain(|id| {
                    let job = &mut model.executions[*id];
                    if let Some(ending) = self.doom(&job.machine.arn, job.began) {
                        job.end(now, ending);
                    }
                    let detail =
                        json!({"stateMachineArn": job.machine.arn.as_str(), "name": job.arn.rsplit(':').next()});
                    events.extend(job.ending().map(|_| json!({"source": "aws.states", "detail": detail})));
                    job.ending().is_none()
                });
                events
            });
            for event in events {
                if random.f64() >= self.scenario.lost_events {
                    self.send(&mut random, event);
                }
            }
            self.activities().iter().filter(|own| own.work != Work::Tasks).for_each(|own| self.sample_index(own));
        }
    }

    /// A short job would succeed between two steps, and then the release would fail only some. `first` is the first
    /// execution that the last step has not seen.
    async fn fail_short_jobs_until_next_step(&self, first: usize) {
        let (now, next_step) = (self.rig.elapsed(), Instant::now() + JOB_STEP);
        let is_near = |release: &BadRelease| release.during.start <= now + JOB_STEP && now <= release.during.end;
        while self.scenario.bad_release.as_ref().is_some_and(is_near) && Instant::now() + secs(0.5) <= next_step {
            sleep(secs(0.5)).await;
            self.rig.stack.stand_in.with(|model, now| {
                for job in model.executions[first..].iter_mut().filter(|job| job.ending().is_none()) {
                    let Some(ending) = self.doom(&job.machine.arn, job.began) else { continue };
                    if serde_json::from_str::<Input>(&job.input).is_ok_and(|it| it.seconds <= JOB_STEP.as_secs()) {
                        job.end(now, ending);
                    }
                }
            });
        }
        sleep_until(next_step).await;
    }

    fn doom(&self, machine: &Arn, began: Instant) -> Option<Ending> {
        let release = self.scenario.bad_release.as_ref()?;
        let is_hit =
            *machine == self.activities()[0].machine("job") && release.during.contains(&(began - self.rig.began));
        is_hit.then(|| match release.trouble {
            Trouble::Throws | Trouble::CannotBeCalled => failed(RELEASES_ERROR),
            Trouble::Hangs => Ending::TimedOut,
            Trouble::ThrottlesEveryCall => failed(THROTTLED),
        })
    }

    fn sample_index(&self, own: &Own) {
        let token = |name: &str| Some(self.rig.item(&format!("job:{name}"))["token"].as_str()?.to_owned());
        let jobs = self.index_of(own).jobs.into_iter().map(|(name, since)| (name.clone(), (since, token(&name))));
        let sample = IndexSample { at: Instant::now(), activity: own.arn.clone(), jobs: jobs.collect() };
        self.indexes.lock().unwrap().extend((!sample.jobs.is_empty()).then_some(sample));
    }
}
