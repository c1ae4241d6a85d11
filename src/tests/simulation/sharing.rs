//! Whatever fails, a named limit's concurrency and rate are never passed, and every queue drains in the end.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::checks::{Checked, ROUNDING, require};
use super::incidents::Kind;
use super::scenario::{pick, transient_fault, up_to};
use crate::config::PollMode;
use crate::drain::Host;
use crate::lease::Clock;
use crate::model::{Stop, freeze, sleep_until_some};
use crate::stand_in::execution::Ending;
use crate::tests::calls::{Calls, shortest_gap};
use crate::tests::network::{ERROR_500, Effect, Network, Op};
use crate::tests::queues::Queues;
use crate::tests::rig::{EPOCH, Rig, secs};
use crate::worker::{Activity, Builder};

const FAULTS_END: Duration = Duration::from_secs(500);
const GIVE_UP: Duration = Duration::from_secs(3_000);

#[derive(Debug)]
struct Scenario {
    slots: Option<usize>,
    rate: Option<f64>,
    weights: Vec<u32>,
    mode: PollMode,
    call_time: Duration,
    /// The share of calls to AWS that are spoiled.
    mishaps: f64,
    incident: Kind,
    during: Range<Duration>,
    /// Whether a long-running worker joins the invocations.
    has_daemon: bool,
}

impl Scenario {
    fn new(random: &mut Rng) -> Self {
        let (slots, rate) = pick(random, [(Some(1), None), (Some(3), None), (Some(3), Some(2.0)), (None, Some(0.2))]);
        let effect = pick(random, [ERROR_500, Effect::LoseRequest, Effect::LoseReply]);
        let kinds =
            [Kind::Kill, Kind::TableOutage(effect), Kind::CutOff(effect), Kind::Freeze, Kind::CannotPoll(ERROR_500)];
        let start = up_to(random, secs(250));
        Self {
            slots,
            rate,
            weights: (0..random.usize(2..4)).map(|_| pick(random, [1, 1, 10, 100])).collect(),
            mode: pick(random, [PollMode::Release, PollMode::Release, PollMode::Wait]),
            call_time: secs(pick(random, [0.3, 8.0, 25.0])),
            mishaps: pick(random, [0.0, 0.0, 0.02, 0.2]),
            incident: pick(random, kinds),
            during: start..start + up_to(random, secs(250)),
            has_daemon: random.bool(),
        }
    }

    /// What becomes of a call at `now`. `is_struck` says whether its worker ran as the incident began.
    fn effect(&self, op: Op, now: Duration, is_struck: bool, random: &mut Rng) -> Effect {
        let is_table = matches!(op, Op::TableRead | Op::TableWrite);
        match self.incident {
            _ if !self.during.contains(&now) => {}
            Kind::TableOutage(effect) if is_table => return effect,
            Kind::CutOff(effect) if is_table && is_struck => return effect,
            Kind::CannotPoll(effect) if op == Op::Poll && is_struck => return effect,
            _ => {}
        }
        if now < FAULTS_END && random.f64() < self.mishaps { transient_fault(random, op) } else { Effect::Pass }
    }
}

/// One process, with a network and a clock of its own. Whether it ends well doesn't matter here.
async fn work(rig: Arc<Rig>, scenario: Arc<Scenario>, worker: Builder, is_daemon: bool, mut random: Rng) {
    let plan = worker.plan().unwrap();
    let began = rig.began;
    let is_struck = rig.elapsed() <= scenario.during.start;
    let [from, until] = [scenario.during.start, scenario.during.end].map(|time| began + time);
    let network = Network::new(rig.stack.stand_in.clone(), secs(0.02));
    let host = Host {
        service: network.clone(),
        table: plan.config.table.as_ref().map(|_| network.clone() as _),
        clock: Clock::Simulated(EPOCH + pick(&mut random, [0, 1_000]), began),
        stop: Stop::default(),
        ..rig.host((!is_daemon).then_some(secs(300)))
    };
    let killed = (is_struck && scenario.incident == Kind::Kill).then_some(from);
    let frozen = (is_daemon && scenario.incident == Kind::Freeze).then_some(from..until);
    let event = if random.u8(..5) == 0 { rig.wake_event() } else { json!({}) }.to_string();
    network.follow(move |op| scenario.effect(op, Instant::now() - began, is_struck, &mut random));
    tokio::select! {
        biased;
        () = sleep_until_some(killed) => {}
        _ = freeze::during(frozen, plan.invoke(&host, &event)) => {}
    }
}

/// Returns how many calls there were. Without a table, each process keeps the limit by itself.
pub(super) async fn run(seed: u64, has_table: bool) -> Result<usize, String> {
    let mut random = Rng::with_seed(seed);
    let scenario = Arc::new(Scenario::new(&mut random));
    let queues =
        Queues::new(&json!({"concurrency": scenario.slots, "tasks_per_second": scenario.rate}), &scenario.weights);
    let calls = Calls::new();
    let mut worker =
        calls.serve(queues.worker.clone().poll_mode(scenario.mode).table(if has_table { "limits" } else { "" }));
    worker = worker.activity(Activity::new("queue-0").task_time(secs(pick(&mut random, [30, 100]))));

    let spread = secs(pick(&mut random, [0, 400]));
    let mut arrivals = Vec::from_iter((0..60).map(|_| up_to(&mut random, spread)));
    arrivals.sort();
    let mut processes = JoinSet::new();
    let mut executions = Vec::new();
    let mut own_random = random.fork();
    let arriving = async {
        for at in arrivals {
            sleep_until(queues.rig.began + at).await;
            let seconds = up_to(&mut own_random, scenario.call_time).as_secs_f64();
            executions.push(queues.start(own_random.usize(..scenario.weights.len()), seconds));
        }
        let is_running = |execution: &usize| queues.rig.ending(*execution).is_none();
        while executions.iter().any(is_running) && queues.rig.elapsed() < GIVE_UP {
            sleep(secs(20)).await;
        }
    };
    let ticking = async {
        for tick in 0.. {
            let is_daemon = scenario.has_daemon && tick == 0;
            processes.spawn(work(queues.rig.clone(), scenario.clone(), worker.clone(), is_daemon, random.fork()));
            sleep(secs(60)).await;
        }
    };
    tokio::select! {
        biased;
        () = arriving => {}
        () = ticking => {}
    }
    while let Some(ended) = processes.try_join_next() {
        ended.map_err(|panic| format!("{panic}\n{scenario:?}"))?;
    }

    let check = || -> Checked {
        require!(scenario.slots.is_none_or(|slots| calls.most_at_once() <= slots), "the fleet passed the concurrency");
        let interval = secs(scenario.rate.map_or(0.0, f64::recip));
        require!(shortest_gap(&calls.all()).saturating_add(ROUNDING) >= interval, "the fleet passed the rate");
        let has_succeeded = |execution: &usize| matches!(queues.rig.ending(*execution), Some(Ending::Succeeded { .. }));
        require!(executions.iter().all(has_succeeded), "a queue was never drained");
        Ok(())
    };
    check().map_err(|broken| format!("{broken}\n{scenario:?}"))?;
    Ok(calls.all().len())
}
