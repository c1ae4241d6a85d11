//! With a table, the limits hold for all invocations and long-running workers together.

use tokio::time::Instant;

use super::checks::{Checked, ROUNDING, held, most_at_once, require};
use super::scenario::Limits;
use super::world::{History, Invoked};
use crate::tests::network::Op;
use crate::tests::rig::secs;

pub(super) fn limits_hold(history: &History) -> Checked {
    if !history.scenario.has_table {
        return Ok(());
    }
    for own in &history.scenario.activities {
        let mut slots = slots_in_use(history, own);
        let mut starts = Vec::new();
        for invoked in &history.invocations {
            let polls = invoked.calls.iter().filter(|call| call.op == Op::Poll);
            for poll in polls.filter(|poll| poll.resource.as_ref() == Some(&own.arn)) {
                slots.extend(poll.ended.map(|ended| while_awake(invoked, poll.began, ended)).unwrap_or_default());
            }
            let tasks = held(history, invoked);
            let runs = tasks.iter().filter(|task| *task.activity == own.arn).filter_map(|task| task.run);
            starts
                .extend(runs.filter(|run| !run.is_later_in_batch && !invoked.thaws_at(run.began)).map(|run| run.began));
        }
        let open_at = |at: Instant| slots.iter().filter(move |(from, to)| (*from..*to).contains(&at));
        let too_many = || {
            let (at, _) = slots.iter().find(|(from, _)| open_at(*from).count() > own.concurrency)?;
            Some(Vec::from_iter(open_at(*at).map(|(from, to)| *from - history.began..*to - history.began)))
        };
        let most = most_at_once(slots.iter().copied());
        require!(most <= own.concurrency, "the fleet passed its concurrency on {}: {:?}", own.arn, too_many());

        starts.sort();
        let interval = secs(own.rate.map_or(0.0, f64::recip));
        let early = starts.windows(2).find(|pair| pair[1] - pair[0] + ROUNDING < interval);
        let early = early.map(|pair| pair[1] - history.began);
        require!(early.is_none(), "the fleet passed its rate on {}, at {early:?}", own.arn);
    }
    Ok(())
}

/// When each task of the activity had a slot.
pub(super) fn slots_in_use(history: &History, own: &Limits) -> Vec<(Instant, Instant)> {
    let mut slots = Vec::new();
    for invoked in &history.invocations {
        for task in held(history, invoked).iter().filter(|task| *task.activity == own.arn) {
            slots.extend(while_awake(invoked, task.received, task.left_its_slot()));
        }
    }
    slots
}

/// A frozen process uses no slot, and nor does the work that it only ends as it thaws.
fn while_awake(invoked: &Invoked, from: Instant, to: Instant) -> Vec<(Instant, Instant)> {
    let Some(frozen) = &invoked.frozen else { return vec![(from, to)] };
    // Time for a reply that was on its way, for a cancelled handler to clean up, and for one report.
    let has_ended_its_work = frozen.end + secs(3);
    let parts = [(from, to.min(frozen.start)), (from.max(has_ended_its_work), to)];
    parts.into_iter().filter(|(from, to)| from < to).collect()
}
