//! The queues and limiters that a drain begins with.

use std::sync::Arc;

use parking_lot::Mutex;

use super::DrainOptions;
use super::host::{Host, Served};
use super::keeper::Keeper;
use super::lease_keeper::{LeaseKeeper, Subject};
use crate::admission::{Budget, Core, Limiter};
use crate::config::Config;
use crate::lease::{BackPressure, Now};

/// Each activity's own limiter has the index of its queue, and the named limits follow.
pub(super) fn limiters(
    config: &Config,
    polled: &[&Served],
    host: &Host,
    options: &DrainOptions,
    now: Now,
) -> (Core, Vec<Keeper>) {
    let mut core = Core::default();
    let mut keepers = Vec::new();
    let mut add = |core: &mut Core, limiter: Limiter, id: &str, kept: &Arc<Mutex<BackPressure>>, jobs| {
        keepers.push(match host.table.clone() {
            Some(table) => {
                let (index, name) = (core.limiters.len(), limiter.name.clone());
                let table_name = config.table.clone().unwrap_or_default();
                let subject = Subject { index, name, id: id.into(), table, table_name, jobs };
                Keeper::Table(Box::new(LeaseKeeper::new(subject, host, options.is_wake_up, now.instant)))
            }
            None => Keeper::Process { kept: kept.clone(), seen: Box::default() },
        });
        core.limiters.push(limiter);
    };
    for (index, served) in polled.iter().enumerate() {
        let spec = &served.spec;
        let budget = Budget::new(spec, config.reserve, host.lifetime);
        // A function's timeout that was read before will do, unless it is too long. It may have been lowered since.
        let known = served.budget_by_function(budget).filter(|known| known.allows_poll(now.instant));
        core.add_queue(spec.clone(), vec![index], known.unwrap_or(budget), options.max_tasks);
        add(
            &mut core,
            Limiter::of_activity(spec, now),
            spec.arn.as_str(),
            &served.back_pressure,
            options.jobs_of(spec),
        );
    }
    for limit in &config.limits {
        let Some(member) = polled.iter().find(|served| limit.covers(&served.spec)) else { continue };
        let index = core.limiters.len();
        for (queue, _) in core.queues.iter_mut().zip(polled).filter(|(_, served)| limit.covers(&served.spec)) {
            queue.limiters.push(index);
        }
        add(
            &mut core,
            Limiter::shared(&limit.name, limit.limits, now),
            &limit.id(),
            &member.shared_back_pressure,
            None,
        );
    }
    core.add_lobbies(now);
    (core, keepers)
}
