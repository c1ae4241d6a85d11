//! With a table, the limits hold for all invocations and long-running workers together.

use super::checks::{Checked, ROUNDING, held, most_at_once, require};
use super::world::History;
use crate::tests::network::Op;
use crate::tests::rig::secs;

pub(super) fn limits_hold(history: &History) -> Checked {
    if !history.scenario.has_table {
        return Ok(());
    }
    let tasks = Vec::from_iter(history.invocations.iter().flat_map(|invoked| held(history, invoked)));
    for own in &history.scenario.activities {
        let tasks = || tasks.iter().filter(|task| *task.activity == own.arn);
        let calls = history.invocations.iter().flat_map(|invoked| &invoked.calls);
        let polls = calls.filter(|call| call.op == Op::Poll && call.resource.as_ref() == Some(&own.arn));
        let slots =
            polls.filter_map(|poll| Some((poll.began, poll.ended?))).chain(tasks().map(|it| (it.received, it.freed)));
        let most = most_at_once(slots);
        require!(most <= own.concurrency, "the fleet passed its concurrency on {}, with {most}", own.arn);

        let mut starts =
            Vec::from_iter(tasks().filter_map(|task| Some(task.run.filter(|run| !run.is_later_in_batch)?.began)));
        starts.sort();
        let interval = secs(own.rate.map_or(0.0, f64::recip));
        let early = starts.windows(2).find(|pair| pair[1] - pair[0] + ROUNDING < interval);
        require!(
            early.is_none(),
            "the fleet passed its rate on {}, at {:?}",
            own.arn,
            early.map(|it| it[1] - history.began)
        );
    }
    Ok(())
}
