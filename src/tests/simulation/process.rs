//! One process, with a network, a clock and a fate of its own.

use std::future::pending;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::handler::{Freezing, Runs, Scripted};
use super::history::Invoked;
use super::host;
use super::incidents::{Incident, Kind};
use super::random::{pick, up_to};
use super::scenario::FAULTS_END;
use super::world::World;
use crate::lease::Clock;
use crate::model::{Stop, freeze, sleep_until_some};
use crate::tests::network::{Effect, Network, Op};
use crate::tests::rig::{EPOCH, secs};

#[derive(Clone, Default)]
struct Fate {
    killed: Option<Instant>,
    /// It dies at this one of its calls, which arrives or doesn't.
    last_call: Option<usize>,
    stopped: Option<Instant>,
    frozen: Option<Range<Instant>>,
    poll_effect: Option<Effect>,
    table_faults: Vec<(Range<Instant>, Effect)>,
}

impl World {
    /// With no timeout, it is a long-running worker, which is told to stop at some point. `own` is an
    /// incident that strikes it alone.
    pub(super) async fn invoke(
        self: Arc<Self>,
        mut random: Rng,
        delay: Duration,
        event: Value,
        timeout: Option<Duration>,
        own: Option<Incident>,
    ) {
        sleep(delay).await;
        let (began, settings) = (Instant::now(), self.scenario.deployed_at(self.rig.elapsed()));
        let fate = self.fate(&mut random, timeout, own);
        let stand_in = &self.rig.stack.stand_in;
        let death = CancellationToken::new();
        let network = self.network(random.fork(), &fate, death.clone());
        let runs = Runs::default();
        let metrics = Arc::new(Mutex::new(Vec::new()));
        let name = format!("worker-{:x}", random.u64(..));

        let mut worker = settings.worker();
        worker.default_handler = Some(Arc::new(Scripted {
            scenario: self.scenario.clone(),
            began: self.rig.began,
            runs: runs.clone(),
            stand_in: stand_in.clone(),
            vendor: self.vendor.clone(),
            death: death.clone(),
        }));
        let mut plan = worker.plan().unwrap();
        let standstills = host::standstills(self.scenario.host, fate.frozen.clone(), random.u64(..));
        if let Some(standstills) = &standstills {
            for served in &mut plan.served {
                served.handler = Arc::new(Freezing { inner: served.handler.clone(), standstills: standstills.clone() });
            }
        }
        let mut host = self.rig.host(timeout);
        let lines = metrics.clone();
        host.metrics = Arc::new(move |line| lines.lock().unwrap().push(line.to_owned()));
        host.service = network.clone();
        host.backends.store = Some(network.clone());
        host.backends.executions = Some(network.clone());
        host.table = settings.has_table.then(|| network.clone() as _);
        host.stop = Stop::default();
        host.id = name.clone();
        host.clock = Clock::Simulated(EPOCH + pick(&mut random, [0, 1_000]), self.rig.began);
        self.sabotage.inspect(|sabotage| sabotage.apply(&mut plan, &mut host));

        let text = event.to_string();
        let mut told_to_stop = None;
        let stopping = async {
            sleep_until_some(fate.stopped).await;
            told_to_stop = Some(Instant::now());
            host.stop.signal();
            pending().await
        };
        let dying = async {
            death.cancelled().await;
            sleep(self.scenario.round_trip.mul_f64(0.75)).await;
        };
        // Dropping the invocation is what a kill does.
        let result = tokio::select! {
            biased;
            () = dying => None,
            result = freeze::during(standstills, plan.invoke(&host, &text)) => Some(result),
            () = sleep_until_some(fate.killed) => None,
            never = stopping => never,
        };
        let ended = Instant::now();
        let polls_left = stand_in.with(|model, _| {
            model.activities.values().flat_map(|queue| &queue.polls).filter(|poll| poll.worker == name).count()
        });
        // Time for anything that outlives the invocation to show.
        sleep(secs(70)).await;
        self.invocations.lock().unwrap().push(Invoked {
            name,
            settings,
            began,
            deadline: host.lifetime.deadline(),
            told_to_stop,
            ended,
            frozen: fate.frozen,
            lateness: self.scenario.lateness(),
            largest_wake_up: network.largest_wake_up.load(Ordering::Relaxed),
            max_tasks: event["worker"]["max_tasks"].as_u64(),
            result,
            polls_left,
            calls: network.records(),
            main_task: tokio::task::id(),
            runs: runs.lock().unwrap().clone(),
            metrics: metrics.lock().unwrap().clone(),
        });
    }

    /// What is to happen to a worker that starts now.
    fn fate(&self, random: &mut Rng, timeout: Option<Duration>, own: Option<Incident>) -> Fate {
        let now = Instant::now();
        let at = |elapsed: Duration| self.rig.began + elapsed;
        let has_mishap = |random: &mut Rng| self.scenario.has_mishap(random, self.rig.elapsed());
        let mut fate = Fate::default();
        if has_mishap(random) {
            fate.killed = Some(now + up_to(random, timeout.unwrap_or(secs(900))));
        }
        if has_mishap(random) {
            fate.last_call = Some(random.usize(1..40));
        }
        if has_mishap(random) {
            fate.stopped = Some(now + up_to(random, secs(120)));
        } else if timeout.is_none() {
            fate.stopped = Some(now + up_to(random, FAULTS_END));
        }
        match own {
            Some(Incident { kind: Kind::CannotPoll(effect), span }) => {
                fate.poll_effect = Some(effect);
                fate.stopped = Some(at(span.end));
            }
            Some(Incident { span, .. }) => {
                let frozen = at(span.start).max(now)..at(span.end).max(now);
                fate.stopped = Some(frozen.end + secs(1) + up_to(random, secs(90)));
                fate.frozen = Some(frozen);
                // No other incident strikes it.
                return fate;
            }
            None => {}
        }
        for Incident { kind, span } in self.scenario.incidents.iter().rev() {
            let span = at(span.start)..at(span.end);
            match *kind {
                Kind::Kill if now < span.start => fate.killed = Some(span.start),
                Kind::TableOutage(effect) => fate.table_faults.push((span, effect)),
                Kind::CutOff(effect) if now < span.start => fate.table_faults.push((span, effect)),
                _ => {}
            }
        }
        fate
    }

    fn network(&self, mut random: Rng, fate: &Fate, death: CancellationToken) -> Arc<Network> {
        let network = Network::new(self.rig.stack.stand_in.clone(), self.scenario.round_trip);
        let (scenario, began) = (self.scenario.clone(), self.rig.began);
        let Fate { poll_effect, table_faults, last_call, .. } = fate.clone();
        let mut calls = 0;
        network.follow(move |op| {
            calls += 1;
            if death.is_cancelled() {
                return Effect::LoseRequest;
            }
            if last_call == Some(calls) && began.elapsed() < FAULTS_END {
                death.cancel();
                return pick(&mut random, [Effect::LoseRequest, Effect::LoseReply]);
            }
            let own = match op {
                Op::Poll => poll_effect,
                Op::TableRead | Op::TableWrite | Op::TableDelete => {
                    table_faults.iter().find(|(span, _)| span.contains(&Instant::now())).map(|(_, effect)| *effect)
                }
                _ => None,
            };
            own.unwrap_or_else(|| scenario.effect(&mut random, began.elapsed(), op))
        });
        network
    }
}
