//! The limits in force: those that were deployed, unless an operator has overridden them.

use tokio::time::Instant;
use tracing::info;

use super::Rate;
use super::pace::Pacer;
use crate::config::Limits;
use crate::lease::{BackPressure, Clock, time_of};

pub(super) struct InForce {
    name: String,
    deployed: Limits,
    overridden: Option<Limits>,
}

impl InForce {
    pub(super) fn new(name: &str, deployed: Limits) -> Self {
        Self { name: name.to_owned(), deployed, overridden: None }
    }

    pub(super) fn get(&self) -> Limits {
        self.overridden.unwrap_or_default().or(self.deployed)
    }

    pub(super) fn is_overridden(&self) -> bool {
        self.overridden.is_some()
    }

    /// Takes up a change of the override, and says whether there was one.
    pub(super) fn follow(
        &mut self,
        state: &BackPressure,
        rate: &mut Rate,
        pacer: &mut Pacer,
        clock: Clock,
        now: Instant,
    ) -> bool {
        // Most drains never meet one, and need not read the wall clock.
        let current = state.limit_override.and_then(|_| state.override_at(clock.now()));
        if current.map(|it| it.limits) == self.overridden {
            return false;
        }
        self.overridden = current.map(|it| it.limits);
        rate.change_to(self.get().tasks_per_second, now);
        pacer.keep_below(self.get().tasks_per_second);
        match current {
            Some(it) => {
                let until = it.until.map(time_of);
                info!(name = self.name, until, "an operator has set {}", it.limits.beside(self.deployed));
            }
            None => info!(name = self.name, "the deployed limits apply again"),
        }
        true
    }
}
