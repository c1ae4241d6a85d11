//! What a seed stands for: the settings, and the faults.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::incidents::{self, Incident};
use crate::config::PollMode;
use crate::model::{Arn, Resource};
use crate::stand_in::arn;
use crate::tests::network::{DENY, ERROR_500, Effect, Op, THROTTLE};
use crate::tests::rig::secs;
use crate::worker::{Activity, Builder, Worker};

/// Faults end here. Arrivals go on, so that each seed also shows a healthy worker.
pub(super) const FAULTS_END: Duration = Duration::from_secs(900);
pub(super) const ARRIVALS_END: Duration = Duration::from_secs(2_400);

pub(super) fn pick<T, const N: usize>(random: &mut Rng, options: [T; N]) -> T {
    random.choice(options).unwrap()
}

pub(super) fn up_to(random: &mut Rng, most: Duration) -> Duration {
    Duration::from_millis(random.u64(..=most.as_millis() as u64))
}

/// One activity's own settings.
#[derive(Debug)]
pub(super) struct Limits {
    pub(super) arn: Arn,
    pub(super) concurrency: usize,
    min_pollers: usize,
    pub(super) max_pollers: usize,
    pub(super) task_time: Duration,
    pub(super) heartbeat: Duration,
    pub(super) rate: Option<f64>,
    /// 0 is off.
    pub(super) batch_size: usize,
    pub(super) has_bucket: bool,
}

impl Limits {
    fn new(random: &mut Rng, index: usize) -> Self {
        let min_pollers = pick(random, [1, 1, 2, 5]);
        let concurrency = pick(random, [1, 2, 5, 64]);
        Self {
            batch_size: pick(random, [0, 0, 0, 4]).min(concurrency),
            has_bucket: random.u8(..4) == 0,
            arn: arn(Resource::Activity, &format!("activity-{index}")).unwrap(),
            concurrency,
            min_pollers,
            max_pollers: min_pollers + pick(random, [0, 2, 15]),
            task_time: secs(pick(random, [0.5, 10.0, 30.0, 120.0])),
            heartbeat: secs(pick(random, [0, 3, 10, 10])),
            rate: pick(random, [None, None, None, Some(0.03), Some(1.5), Some(7.0)]),
        }
    }

    pub(super) fn activity(&self) -> Activity {
        let activity = Activity::new(self.arn.as_str()).concurrency(self.concurrency).task_time(self.task_time);
        let activity = activity.min_pollers(self.min_pollers).max_pollers(self.max_pollers);
        let activity =
            activity.batch_size(self.batch_size).payload_bucket(if self.has_bucket { "s3://sim" } else { "" });
        self.rate.into_iter().fold(activity.heartbeat_interval(self.heartbeat), Activity::tasks_per_second)
    }
}

#[derive(Debug)]
pub(super) struct Scenario {
    pub(super) random: Rng,
    pub(super) mode: PollMode,
    pub(super) activities: Vec<Limits>,
    /// The worker also serves an activity that doesn't exist.
    pub(super) has_deleted_activity: bool,
    poll_time: Duration,
    /// The longest of the activities'.
    pub(super) task_time: Duration,
    /// For a batch to fill and get its start.
    pub(super) longest_wait: Duration,
    pub(super) reserve: Duration,
    pub(super) timeout: Duration,
    pub(super) watches: bool,
    pub(super) has_table: bool,
    pub(super) breaker_failures: u32,
    pub(super) round_trip: Duration,
    /// The chance that a call is spoiled, that an invocation is killed, and so on.
    pub(super) mishaps: f64,
    /// While one lasts, every call of a kind meets the same fault.
    storms: Vec<(Range<Duration>, Op, Effect)>,
    /// A seed that has these has no other fault.
    pub(super) incidents: Vec<Incident>,
}

impl Scenario {
    pub(super) fn new(seed: u64) -> Self {
        let mut own = Rng::with_seed(seed);
        let random = &mut own;
        let mode = pick(random, [PollMode::Release, PollMode::Release, PollMode::Wait, PollMode::HangUp]);
        let (poll_time, reserve) =
            (secs(pick(random, [0.2, 5.0, 20.0, 70.0])), secs(pick(random, [1.0, 1.5, 5.0, 12.0])));
        let activities = Vec::from_iter((0..pick(random, [1, 1, 2, 3])).map(|index| Limits::new(random, index)));
        let task_time = activities.iter().map(|limits| limits.task_time).max().unwrap();
        let batch_wait = |limits: &Limits| secs(1.0 + limits.rate.map_or(0.0, f64::recip));
        let longest_wait = activities.iter().filter(|it| it.batch_size > 0).map(batch_wait).max().unwrap_or_default();
        let longest_poll = if mode == PollMode::HangUp { poll_time } else { secs(65) };
        let has_incidents = seed % 3 == 2;
        let mishaps = if has_incidents { 0.0 } else { pick(random, [0.0, 0.01, 0.05, 0.3]) };
        let storm = |_| {
            let (start, op) = (
                up_to(random, FAULTS_END),
                pick(
                    random,
                    [
                        Op::Poll,
                        Op::Heartbeat,
                        Op::Success,
                        Op::Failure,
                        Op::Start,
                        Op::List,
                        Op::TableRead,
                        Op::TableWrite,
                        Op::Download,
                        Op::Upload,
                    ],
                ),
            );
            let code = pick(random, ["KmsAccessDeniedException", "ExpiredTokenException", "InvalidToken"]);
            let refusal = pick(random, [DENY, Effect::Refuse(code), Effect::Refuse(code)]);
            let effect = if random.u8(..3) == 0 { refusal } else { transient_fault(random, op) };
            (start..start + up_to(random, secs(200)), op, effect)
        };
        let storms = (0..if mishaps > 0.0 { 5 } else { 0 }).map(storm).collect();
        Self {
            mode,
            activities,
            has_deleted_activity: random.u8(..12) == 0,
            poll_time,
            task_time,
            longest_wait,
            reserve,
            timeout: longest_poll + longest_wait + task_time + reserve + secs(pick(random, [2, 20, 200, 700])),
            watches: random.bool(),
            has_table: has_incidents || random.u8(..3) > 0,
            breaker_failures: if has_incidents { 0 } else { pick(random, [0, 0, 3]) },
            // The shortest reserve leaves 0.5 s, which must hold a rejected output and its failure.
            round_trip: secs(pick(random, [0.0, 0.02, 0.2])),
            mishaps,
            storms,
            incidents: if has_incidents { incidents::plan(random) } else { Vec::new() },
            random: own,
        }
    }

    pub(super) fn worker(&self) -> Builder {
        let worker = Worker::builder().poll_mode(self.mode).poll_time(self.poll_time).reserve_time(self.reserve);
        let worker = worker.table(if self.has_table { "limits" } else { "" }).breaker_failures(self.breaker_failures);
        let deleted = Activity::new(arn(Resource::Activity, "deleted").unwrap().as_str()).task_time(secs(0.5));
        let deleted = self
            .has_deleted_activity
            .then(|| deleted.release_arn(arn(Resource::StateMachine, "deleted").unwrap().as_str()));
        self.activities.iter().map(Limits::activity).chain(deleted).fold(worker, Builder::activity)
    }

    pub(super) fn limits(&self, activity: &Arn) -> &Limits {
        self.activities.iter().find(|limits| limits.arn == *activity).unwrap()
    }

    pub(super) fn has_sound_handler(&self) -> bool {
        !self.incidents.is_empty()
    }

    pub(super) fn has_faults(&self) -> bool {
        self.mishaps > 0.0 || !self.incidents.is_empty()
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

pub(super) fn transient_fault(random: &mut Rng, op: Op) -> Effect {
    // The service asks clients to allow a poll 5 s more than it holds one.
    let slow = Effect::Slow(up_to(random, secs(if op == Op::Poll { 4 } else { 12 })));
    let particular = match op {
        Op::Poll => Effect::Empty,
        Op::Start => Effect::Late(up_to(random, secs(20))),
        Op::Heartbeat => Effect::Refuse("KmsThrottlingException"),
        _ => slow,
    };
    pick(random, [THROTTLE, ERROR_500, Effect::LoseRequest, Effect::LoseReply, Effect::Break, slow, particular])
}
