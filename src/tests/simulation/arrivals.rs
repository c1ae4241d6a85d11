//! The executions that a scenario starts.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use serde_json::json;
use tokio::time::sleep;

use super::handler::{Behaviour, Input};
use super::random::{one_in, pick, up_to};
use super::scenario::{ARRIVALS_END, BadRelease, Load};
use super::settings::{Own, Work};
use super::world::World;
use crate::stand_in::execution::Stage;
use crate::tests::rig::secs;

/// An activity gets no more executions than its limits and its vendor can take in this time, or else a few.
const MOST_WORK: Duration = Duration::from_secs(2 * 3_600);
const FEW_EXECUTIONS: usize = 5;
/// The other arrivals are enough to test a slower rate.
const FAST_RATE: f64 = 5.0;
/// Under a sustained load, this is several times what can start between two looks at the queue.
const KEPT_IN_QUEUE: usize = 150;

fn quick(behaviour: Behaviour) -> Input {
    Input { behaviour, length: secs(0.005), parent: 0, seconds: 1 }
}

impl World {
    /// Returns the execution, unless the activity has had all that it can take.
    pub(super) fn start(&self, random: &mut Rng, own: &Own, mut input: Input) -> Option<usize> {
        if !self.has_room_for_execution(own) {
            return None;
        }
        let stand_in = &self.rig.stack.stand_in;
        let parent = stand_in.with(|model, _| model.executions.len());
        let tenant = self.scenario.tenants.of_execution(parent);
        if self.scenario.may_have_broken_tenants(own) {
            input.behaviour = self.scenario.tenants.trouble_of(tenant).unwrap_or(input.behaviour);
        }
        // A job succeeds whatever its input's behaviour is.
        let mut has_to_end = !input.behaviour.never_gets_better() || own.work == Work::Jobs;
        // A pointer names no tenant, and would take a broken one's task into the group of all other pointers.
        let may_be_stored = !input.behaviour.is_of_broken_tenant();
        let mut input = json!(Input { parent, ..input });
        if own.groups.is_some() {
            input["group"] = json!(tenant);
        }
        let mut input = input.to_string();
        if own.work != Work::Jobs && self.scenario.has_odd_inputs && one_in(random, 50) {
            input = json!("no input").to_string();
            has_to_end = true;
        }
        if has_to_end {
            self.awaited.lock().unwrap().push(parent);
        }
        if own.has_bucket && random.bool() && may_be_stored {
            let path = format!("sim/{parent}");
            let pointer = json!({"@middy-store": format!("s3://{path}")}).to_string();
            stand_in.with(|model, _| model.objects.insert(path, std::mem::replace(&mut input, pointer).into()));
        }
        Some(self.rig.start_on(&own.definitions.machine_for(own, parent), input))
    }

    fn has_room_for_execution(&self, own: &Own) -> bool {
        let by_vendor = self.scenario.vendor.map(|vendor| vendor.capacity(own.concurrency));
        let per_second = self.scenario.slowest_rate(own).into_iter().chain(by_vendor).fold(f64::MAX, f64::min);
        let mut started = self.started.lock().unwrap();
        let count = started.entry(own.arn.clone()).or_default();
        *count += 1;
        *count <= FEW_EXECUTIONS.max((per_second * MOST_WORK.as_secs_f64()) as usize)
            || self.scenario.load == Load::Sustained
    }

    /// One execution, a burst or a stream of them.
    pub(super) async fn arrivals(self: Arc<Self>, mut random: Rng) {
        let latest = if random.bool() { secs(600) } else { ARRIVALS_END - secs(600) };
        sleep(up_to(&mut random, latest)).await;
        let own = random.choice(self.activities()).unwrap();
        let gap = secs(pick(&mut random, [0, 0, 1, 25]));
        for _ in 0..pick(&mut random, [1, 1, 3, if own.work == Work::Tasks { 20 } else { 6 }]) {
            let make = if self.scenario.has_odd_inputs { Input::odd } else { Input::sound };
            let input = make(&mut random, own);
            let is_too_large = self.scenario.has_large_inputs && one_in(&mut random, 10);
            let input = if is_too_large { Input { behaviour: Behaviour::TooLarge, ..input } } else { input };
            let Some(id) = self.start(&mut random, own, input) else { return };
            if self.scenario.has_mishap(&mut random, self.rig.elapsed()) {
                let (delay, stand_in) = (up_to(&mut random, secs(90)), self.rig.stack.stand_in.clone());
                tokio::spawn(async move { (sleep(delay).await, stand_in.with(|model, now| model.stop(now, id))) });
            }
            if self.scenario.settings().watches {
                self.send(&mut random, self.rig.wake_event());
            }
            sleep(up_to(&mut random, gap)).await;
        }
    }

    /// Quick tasks, and among them a run of bad inputs or a share of them.
    pub(super) async fn backlog(self: Arc<Self>, mut random: Rng, release: BadRelease) {
        sleep(release.during.start).await;
        let own = &self.activities()[0];
        let (bad, bad_share) = match self.scenario.has_odd_inputs {
            true => (pick(&mut random, [0..0, 0..15, 10..25]), pick(&mut random, [0.0, 0.25])),
            false => (0..0, 0.0),
        };
        for index in 0..random.usize(40..70) {
            let is_bad = bad.contains(&index) || random.f64() < bad_share;
            let behaviour = if is_bad { Behaviour::Throw } else { Behaviour::Succeed };
            self.start(&mut random, own, Input { behaviour, length: secs(0.02), parent: 0, seconds: 15 });
        }
    }

    /// It comes amid a backlog, in a queue whose handler runs in the worker.
    pub(super) async fn killer(self: Arc<Self>, mut random: Rng, at: Duration) {
        sleep(at).await;
        let Some(own) = self.activities().iter().find(|own| own.work != Work::Jobs) else { return };
        let place = random.usize(..20);
        for index in 0..20 {
            let behaviour = if index == place { Behaviour::Kill } else { Behaviour::Succeed };
            let length = up_to(&mut random, secs(1));
            self.start(&mut random, own, Input { behaviour, length, parent: 0, seconds: 1 });
        }
    }

    /// Three seconds' worth of quick tasks for each activity with a fast rate, so that the rate has to hold them back.
    pub(super) async fn rush(self: Arc<Self>, mut random: Rng) {
        sleep(up_to(&mut random, ARRIVALS_END - secs(600))).await;
        for own in self.activities().iter().filter(|own| own.work == Work::Tasks) {
            let rate = self.scenario.slowest_rate(own).filter(|rate| *rate >= FAST_RATE).unwrap_or(0.0);
            // One slot makes at most this many round trips a second.
            let most = 25.0 * own.concurrency as f64;
            for _ in 0..(3.0 * rate.min(most)) as usize {
                self.start(&mut random, own, quick(Behaviour::Succeed));
            }
        }
    }

    /// Keeps the first activity's queue from running dry.
    pub(super) async fn sustained_load(self: Arc<Self>, mut random: Rng) {
        let mut queued = Vec::<usize>::new();
        while self.rig.elapsed() < ARRIVALS_END {
            self.rig.stack.stand_in.with(|model, _| queued.retain(|id| model.executions[*id].stage == Stage::Queued));
            for _ in queued.len()..KEPT_IN_QUEUE {
                queued.extend(self.start(&mut random, &self.activities()[0], quick(Behaviour::Succeed)));
            }
            sleep(secs(1)).await;
        }
    }
}
