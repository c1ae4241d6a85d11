//! The limit on units a minute, such as tokens. What a call costs is known only from its answer.
//!
//! So each start is charged the mean, and each answer puts its true cost in place of that charge. The limit
//! pays the debt off evenly, and a call starts when none is left. A quiet spell earns no credit. A refund
//! does, a little, or else costs that vary would leave part of the limit unused.

use std::time::Duration;

use tokio::time::Instant;

use super::{Blocked, InUse, Reason};
use crate::lease::{Clock, Mean, UnitsAccount};

const MOST_CREDIT: Duration = Duration::from_secs(10);
/// One absurd number in an output must not stall the queue.
const DEAREST_TASK: Duration = Duration::from_secs(600);
/// The mean follows about this many of the latest tasks.
const TASKS_IN_MEAN: u32 = 10;
/// Tasks are claimed this long before their starts, so that a poll's round trip wastes no units.
const CLAIM_AHEAD: Duration = Duration::from_secs(1);
/// A call may start this early, since a timer is always a little late.
const TOLERANCE: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
pub(super) struct Units {
    per_second: f64,
    clock: Clock,
}

impl Units {
    pub(super) fn new(per_minute: Option<f64>, clock: Clock) -> Option<Self> {
        Some(Self { per_second: per_minute? / 60.0, clock })
    }

    fn allowed_in(self, time: Duration) -> f64 {
        self.per_second * time.as_secs_f64()
    }

    pub(super) fn dearest_task(self) -> f64 {
        self.allowed_in(DEAREST_TASK)
    }

    /// The account as it stands now.
    fn paid_up(self, account: UnitsAccount) -> UnitsAccount {
        let as_of = self.clock.now().max(account.as_of);
        let debt = (account.spent - account.paid).max(0.0);
        let paid = account.paid + debt.min(self.allowed_in(Duration::from_millis(as_of - account.as_of)));
        UnitsAccount { paid: paid.min(account.spent + self.allowed_in(MOST_CREDIT)), as_of, ..account }
    }

    /// A refund is a negative charge.
    pub(super) fn charge(self, account: &mut UnitsAccount, units: f64) {
        *account = self.paid_up(*account);
        account.spent += units;
    }

    /// How long it takes to pay off the debt, and this much more.
    pub(super) fn time_to_pay(self, account: UnitsAccount, more: f64) -> Duration {
        let UnitsAccount { spent, paid, .. } = self.paid_up(account);
        let seconds = (spent - paid + more) / self.per_second;
        Duration::from_secs_f64(seconds.clamp(0.0, 86_400.0))
    }

    /// A poll may open if its task would soon start, even if all open polls brought one at once.
    pub(super) fn check(
        self,
        account: UnitsAccount,
        mean: f64,
        in_use: &InUse,
        tasks_per_call: usize,
        now: Instant,
    ) -> Result<(), Blocked> {
        let calls_ahead = (in_use.polls + in_use.waiting) / tasks_per_call;
        let ahead = (calls_ahead * tasks_per_call) as f64 * mean;
        if ahead > self.allowed_in(CLAIM_AHEAD) {
            return Err(Blocked::by(Reason::Units));
        }
        blocked_for(self.time_to_pay(account, ahead).saturating_sub(CLAIM_AHEAD), now)
    }

    pub(super) fn check_start(self, account: UnitsAccount, now: Instant) -> Result<(), Blocked> {
        blocked_for(self.time_to_pay(account, 0.0), now)
    }
}

fn blocked_for(wait: Duration, now: Instant) -> Result<(), Blocked> {
    if wait > TOLERANCE { Err(Blocked::until(Reason::Units, now + wait)) } else { Ok(()) }
}

/// Until there is a mean, one call runs at a time.
pub(super) fn check_mean(mean: Option<Mean>, in_use: &InUse, tasks_per_call: usize) -> Result<(), Blocked> {
    if mean.is_none() && in_use.slots() >= tasks_per_call { Err(Blocked::by(Reason::Units)) } else { Ok(()) }
}

pub(super) fn add_to_mean(mean: &mut Option<Mean>, units: f64) {
    let mean = mean.get_or_insert(Mean { units, tasks: 0 });
    mean.tasks = (mean.tasks + 1).min(TASKS_IN_MEAN);
    mean.units += (units - mean.units) / f64::from(mean.tasks);
}
