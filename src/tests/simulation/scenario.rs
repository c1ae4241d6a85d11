//! What a seed stands for. It picks each feature and each fault by itself, so that any may meet any other.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::host::SlowHost;
use super::incidents::{self, Incident};
use super::operator::{self, Command};
use super::random::{between, one_in, pick, up_to};
use super::settings::{Own, Settings, Work};
use super::tenants::Tenants;
use super::vendors;
use crate::config::PollMode;
use crate::tests::network::{DENY, ERROR_500, Effect, Op, THROTTLE};
use crate::tests::remote::Habits;
use crate::tests::rig::secs;

/// Faults, commands and deploys end here. Arrivals go on, so that each seed also shows a healthy worker.
pub(super) const FAULTS_END: Duration = Duration::from_secs(900);
pub(super) const ARRIVALS_END: Duration = Duration::from_secs(2_400);
const LONGEST_CALL: Duration = Duration::from_secs(240);

#[derive(Debug)]
pub(super) struct Scenario {
    pub(super) random: Rng,
    /// Each with the time from which new processes have it.
    pub(super) deploys: Vec<(Duration, Arc<Settings>)>,
    pub(super) timeout: Duration,
    /// How much of that is left for polls.
    pub(super) polling_time: Duration,
    pub(super) round_trip: Duration,
    pub(super) host: Option<SlowHost>,
    pub(super) load: Load,
    pub(super) tenants: Tenants,
    /// The most executions that one call lists.
    pub(super) page_size: usize,
    /// Long-running workers beside the invocations.
    pub(super) daemons: usize,
    /// The handler calls it.
    pub(super) vendor: Option<Habits>,
    /// The vendor throttles some inputs whenever they come.
    pub(super) has_large_inputs: bool,
    /// When an input arrives that kills any worker which runs it, for as long as there are faults.
    pub(super) killer: Option<Duration>,
    /// Some inputs make the handler fail, panic, throttle or overrun.
    pub(super) has_odd_inputs: bool,
    pub(super) bad_release: Option<BadRelease>,
    pub(super) commands: Vec<Command>,
    /// The chance that a call is spoiled, that an invocation is killed, and so on.
    pub(super) mishaps: f64,
    /// While one lasts, every call of a kind meets the same fault.
    storms: Vec<(Range<Duration>, Op, Effect)>,
    pub(super) incidents: Vec<Incident>,
    /// The share of jobs' ends that wake nobody.
    pub(super) lost_events: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Load {
    /// Single executions, bursts and streams.
    Mixed,
    /// The queue is never empty, so the share of the vendor's capacity that is used can be measured.
    Sustained,
}

/// It hits the first activity, which gets a backlog as it begins.
#[derive(Clone, Debug)]
pub(super) struct BadRelease {
    pub(super) trouble: Trouble,
    pub(super) during: Range<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Trouble {
    Throws,
    Hangs,
    /// As a function that is waking.
    CannotBeCalled,
    ThrottlesEveryCall,
}

impl Scenario {
    pub(super) fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut scenario =
            if one_in(&mut random, 40) { Self::sustained(&mut random) } else { Self::mixed(&mut random) };
        scenario.random = random;
        scenario
    }

    /// The recommended set-up with no fault, against a vendor that is slow enough to simulate for long.
    fn sustained(random: &mut Rng) -> Self {
        let rate = between(random, 0.5, 5.0);
        Self {
            random: random.clone(),
            deploys: vec![(Duration::ZERO, Arc::new(Settings::recommended(random)))],
            timeout: secs(300),
            polling_time: secs(200),
            round_trip: secs(0.02),
            host: SlowHost::draw(random),
            load: Load::Sustained,
            tenants: Tenants::draw(random),
            page_size: 1_000,
            daemons: 0,
            vendor: Some(vendors::generate(random, Some(rate), secs(10))),
            has_large_inputs: false,
            killer: None,
            has_odd_inputs: false,
            bad_release: None,
            commands: Vec::new(),
            mishaps: 0.0,
            storms: Vec::new(),
            incidents: Vec::new(),
            lost_events: 0.0,
        }
    }

    fn mixed(random: &mut Rng) -> Self {
        let first = Settings::new(random);
        let mut deploys = vec![(Duration::ZERO, Arc::new(first.clone()))];
        if one_in(random, 4) {
            deploys.push((up_to(random, FAULTS_END), Arc::new(first.redeployed(random))));
        }
        let longest_poll = if first.mode == PollMode::HangUp { first.poll_time } else { secs(65) };
        let longest_wait = deploys.iter().map(|(_, settings)| settings.longest_wait()).max().unwrap();
        // A sweep, or the lease of a named limit, would take all of two seconds.
        let needs_time = deploys.iter().any(|(_, settings)| settings.has_jobs() || settings.has_named_limit());
        let polling_time = secs(pick(random, [if needs_time { 20 } else { 2 }, 20, 200, 200, 700]));
        let vendor = one_in(random, 3).then(|| vendor(random, &first));
        // A call that no invocation has time for could never succeed. The worker takes over up to a tick late.
        let is_slow = |call: &Duration| first.activities.iter().any(|own| *call > own.task_time);
        let slow_call = vendor.map(Habits::longest_call).filter(is_slow);
        let polling_time = polling_time.max(slow_call.unwrap_or_default());
        let mishaps = pick(random, [0.0, 0.0, 0.0, 0.01, 0.05, 0.3]);
        let mut scenario = Self {
            timeout: longest_poll + longest_wait + first.task_time() + first.reserve + polling_time,
            polling_time,
            // The shortest reserve leaves 0.5 s, which must hold a rejected output and its failure.
            round_trip: secs(pick(random, [0.0, 0.02, 0.2])),
            host: SlowHost::draw(random),
            load: Load::Mixed,
            tenants: Tenants::draw(random),
            page_size: pick(random, [3, 1_000]),
            daemons: pick(random, [0, 0, 0, 0, 1, 2]),
            vendor,
            has_large_inputs: vendor.is_some() && one_in(random, 3),
            killer: (first.has_table && one_in(random, 8)).then(|| up_to(random, secs(200))),
            has_odd_inputs: random.bool(),
            bad_release: one_in(random, 4).then(|| bad_release(random)),
            commands: if first.has_table && one_in(random, 3) { operator::plan(random, &first) } else { Vec::new() },
            mishaps,
            storms: (0..if mishaps > 0.0 { pick(random, [0, 5, 5]) } else { 0 }).map(|_| storm(random)).collect(),
            incidents: if random.u8(..5) < 2 { incidents::plan(random) } else { Vec::new() },
            lost_events: pick(random, [0.0, 0.3, 1.0]),
            deploys,
            random: random.clone(),
        };
        if !scenario.commands.is_empty() {
            operator::add_for_groups(random, &first, &mut scenario.commands);
        }
        if scenario.mishaps > 0.0 && scenario.settings().watches && random.bool() {
            let start = up_to(random, FAULTS_END);
            let effect =
                pick(random, [DENY, Effect::Refuse("KmsAccessDeniedException"), THROTTLE, Effect::LoseRequest]);
            scenario.storms.push((start..start + up_to(random, secs(400)), Op::DescribeMachine, effect));
        }
        scenario
    }

    /// For what no deploy changes.
    pub(super) fn settings(&self) -> &Settings {
        &self.deploys[0].1
    }

    pub(super) fn deployed_at(&self, elapsed: Duration) -> Arc<Settings> {
        self.deploys.iter().rfind(|(since, _)| *since <= elapsed).unwrap().1.clone()
    }

    pub(super) fn all_settings(&self) -> impl Iterator<Item = &Settings> {
        self.deploys.iter().map(|(_, settings)| &**settings)
    }

    pub(super) fn has_sound_handler(&self) -> bool {
        let has_broken_tenants = self.settings().activities.iter().any(|own| self.may_have_broken_tenants(own));
        !self.has_odd_inputs && self.vendor.is_none() && self.bad_release.is_none() && !has_broken_tenants
    }

    /// Without requeue, no worker could get past a broken tenant's tasks and keep them too.
    pub(super) fn may_have_broken_tenants(&self, own: &Own) -> bool {
        let can_be_set_aside = own.groups.is_some() && own.definitions.all_have_the_rule();
        self.tenants.broken_share > 0.0 && can_be_set_aside && own.work != Work::Jobs
    }

    /// How late any one timer can be.
    pub(super) fn lateness(&self) -> Duration {
        self.host.map_or(Duration::ZERO, SlowHost::lateness)
    }

    /// The slowest rate that any deploy sets for its tasks.
    pub(super) fn slowest_rate(&self, own: &Own) -> Option<f64> {
        self.all_settings().flat_map(|settings| settings.rates_of(settings.of(&own.arn))).reduce(f64::min)
    }

    pub(super) fn has_faults(&self) -> bool {
        self.mishaps > 0.0 || !self.incidents.is_empty() || self.killer.is_some()
    }

    pub(super) fn has_mishap(&self, random: &mut Rng, elapsed: Duration) -> bool {
        elapsed < FAULTS_END && random.f64() < self.mishaps
    }

    pub(super) fn effect(&self, random: &mut Rng, elapsed: Duration, op: Op) -> Effect {
        match self.storms.iter().find(|(span, kind, _)| *kind == op && span.contains(&elapsed)) {
            Some((_, _, effect)) if elapsed < FAULTS_END => *effect,
            _ if self.has_mishap(random, elapsed) => transient_fault(random, op),
            _ => Effect::Pass,
        }
    }
}

fn vendor(random: &mut Rng, settings: &Settings) -> Habits {
    // Without heartbeats, the state's HeartbeatSeconds bounds a task.
    let has_heartbeats = settings.activities.iter().all(|own| !own.heartbeat.is_zero());
    let rate = (!one_in(random, 3)).then(|| between(random, 0.5, 500.0));
    vendors::generate(random, rate, if has_heartbeats { LONGEST_CALL } else { secs(10) })
}

fn bad_release(random: &mut Rng) -> BadRelease {
    let trouble = pick(random, [Trouble::Throws, Trouble::Hangs, Trouble::CannotBeCalled, Trouble::ThrottlesEveryCall]);
    let (start, longest) = (up_to(random, secs(300)), pick(random, [60, 600, 1_200]));
    BadRelease { trouble, during: start..start + up_to(random, secs(longest)) }
}

fn storm(random: &mut Rng) -> (Range<Duration>, Op, Effect) {
    use Op::*;
    let start = up_to(random, FAULTS_END);
    let op = pick(random, [Poll, Heartbeat, Success, Failure, Start, List, TableRead, TableWrite, Download, Upload]);
    let op = if one_in(random, 6) { pick(random, [TableDelete, StartJob, DescribeJob, StopJob]) } else { op };
    let code = pick(random, ["KmsAccessDeniedException", "ExpiredTokenException", "InvalidToken"]);
    let refusal = pick(random, [DENY, Effect::Refuse(code), Effect::Refuse(code)]);
    let effect = if one_in(random, 3) { refusal } else { transient_fault(random, op) };
    (start..start + up_to(random, secs(200)), op, effect)
}

fn transient_fault(random: &mut Rng, op: Op) -> Effect {
    // The service asks clients to allow a poll 5 s more than it holds one.
    let slow = Effect::Slow(up_to(random, secs(if op == Op::Poll { 4 } else { 12 })));
    let particular = match op {
        Op::Poll => Effect::Empty,
        Op::Start => Effect::Late(up_to(random, secs(20))),
        // A start that is held up on its way must still find its slot taken.
        Op::StartJob => Effect::Slow(up_to(random, secs(280))),
        Op::Heartbeat => Effect::Refuse("KmsThrottlingException"),
        _ => slow,
    };
    pick(random, [THROTTLE, ERROR_500, Effect::LoseRequest, Effect::LoseReply, Effect::Break, slow, particular])
}
