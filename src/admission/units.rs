//! The limit on units a minute, such as tokens. What a call costs is known only from its answer.
//!
//! So each start is charged the mean, and each answer puts its true cost in place of that charge. The limit
//! pays the debt off evenly, and a call starts when none is left. A quiet spell earns no credit. A refund
//! does, a little, or else costs that vary would leave part of the limit unused.

use std::time::Duration;

use super::blocked::{Blocked, Reason};
use crate::lease::{Now, UnitsAccount};

const MOST_CREDIT: Duration = Duration::from_secs(10);
/// Absurd numbers in outputs must not stall the queue.
const MOST_DEBT: Duration = Duration::from_secs(600);
/// Ten minutes' worth of the highest limit that can be set. More is absurd even while there is no limit.
pub(super) const HIGHEST_COST: f64 = 1e16;
/// Tasks are claimed this long before their starts, so that a poll's round trip wastes no units.
const CLAIM_AHEAD: Duration = Duration::from_secs(1);
/// A call may start this early, since a timer is always a little late.
const TOLERANCE: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
pub(super) struct Units {
    pub(super) per_minute: f64,
}

impl Units {
    pub(super) fn allowed_in(self, time: Duration) -> f64 {
        self.per_minute / 60.0 * time.as_secs_f64()
    }

    pub(super) fn is_absurd(self, cost: f64) -> bool {
        cost > self.allowed_in(MOST_DEBT)
    }

    /// The account as it stands now.
    fn paid_up(self, account: UnitsAccount, now: Now) -> UnitsAccount {
        let as_of = now.wall.max(account.as_of);
        let paid = account.paid.max(account.spent - self.allowed_in(MOST_DEBT));
        let debt = (account.spent - paid).max(0.0);
        let paid = paid + debt.min(self.allowed_in(Duration::from_millis(as_of - account.as_of)));
        UnitsAccount { paid: paid.min(account.spent + self.allowed_in(MOST_CREDIT)), as_of, ..account }
    }

    /// A refund is a negative charge.
    pub(super) fn charge(self, account: &mut UnitsAccount, units: f64, now: Now) {
        *account = self.paid_up(*account, now);
        account.spent += units.min(self.allowed_in(MOST_DEBT) - (account.spent - account.paid));
    }

    /// A task may have a slot if it would soon start, behind calls that cost this much.
    pub(super) fn check_slot(self, account: UnitsAccount, ahead: f64, now: Now) -> Result<(), Blocked> {
        let spare = self.allowed_in(CLAIM_AHEAD) - ahead;
        if spare < 0.0 { Err(Blocked::by(Reason::Units)) } else { self.check_debt(account, spare, now) }
    }

    /// Blocked until the debt is down to `allowed`.
    pub(super) fn check_debt(self, account: UnitsAccount, allowed: f64, now: Now) -> Result<(), Blocked> {
        let UnitsAccount { spent, paid, .. } = self.paid_up(account, now);
        let wait = Duration::from_secs_f64((spent - paid - allowed).max(0.0) * 60.0 / self.per_minute);
        if wait > TOLERANCE { Err(Blocked::until(Reason::Units, now.instant + wait)) } else { Ok(()) }
    }
}
