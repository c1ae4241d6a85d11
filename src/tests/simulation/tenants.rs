//! Whose tasks an activity with groups gets, and which of those tenants are broken for good.

use fastrand::Rng;

use super::handler::Behaviour;
use super::random::pick;

#[derive(Clone, Copy, Debug)]
pub(super) struct Tenants {
    count: usize,
    pub(super) broken_share: f64,
    trouble: Behaviour,
    seed: u64,
}

impl Tenants {
    pub(super) fn draw(random: &mut Rng) -> Self {
        Self {
            count: pick(random, [1, 2, 6, 6, 30, 2_000]),
            broken_share: pick(random, [0.0, 0.0, 0.0, 0.1, 0.3, 0.9]),
            trouble: pick(random, [Behaviour::RevokedKey, Behaviour::NoCredit, Behaviour::LongWait]),
            seed: random.u64(..),
        }
    }

    /// The first tenant is large, and has every other execution.
    pub(super) fn of_execution(self, execution: usize) -> usize {
        if execution.is_multiple_of(2) || self.count == 1 { 0 } else { 1 + execution / 2 % (self.count - 1) }
    }

    /// What each of its tasks meets, if it is broken.
    pub(super) fn trouble_of(self, tenant: usize) -> Option<Behaviour> {
        (Rng::with_seed(self.seed ^ tenant as u64).f64() < self.broken_share).then_some(self.trouble)
    }
}
