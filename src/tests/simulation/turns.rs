//! No group starves: while its task is in hand and free to start, no other group gets two turns.

use super::history::{Checked, Held, History, require};
use crate::stand_in::execution::Step;

pub(super) fn are_fair(history: &History, tasks: &[Held]) -> Checked {
    let scenario = &history.scenario;
    let is_plain = |task: &&Held| {
        task.own.groups == Some(Default::default()) && task.own.batch_size == 0 && !task.own.prepares_tasks()
    };
    let plain = Vec::from_iter(tasks.iter().filter(is_plain));
    // Anything else may hold one group back.
    if scenario.has_faults() || !scenario.commands.is_empty() || !scenario.has_sound_handler() {
        return Ok(());
    }
    // So may a failure of its own.
    let has_failed = |task: &&&Held| task.run().is_some() && task.verdict != Some(&Step::Succeeded);
    let failed = Vec::from_iter(plain.iter().filter(has_failed));
    let is_sound = |task: &&&Held| !failed.iter().any(|it| it.group == task.group && it.received <= task.freed);
    for task in plain.iter().filter(is_sound) {
        let is_beside = |other: &&&Held| std::ptr::eq(other.invoked, task.invoked) && other.own.arn == task.own.arn;
        let starts = plain.iter().filter(is_beside).filter_map(|other| Some((*other, other.got_its_slot()?)));
        let own_starts = starts.clone().filter(|(other, at)| other.group == task.group && *at >= task.received);
        let turn = own_starts.map(|(_, at)| at).fold(task.freed, Ord::min);
        let passing = starts.filter(|(other, at)| other.group != task.group && (task.received..turn).contains(at));
        let mut groups = Vec::from_iter(passing.map(|(other, _)| &other.group));
        groups.sort();
        // Those that had their slots already come first.
        let most = task.own.concurrency + 1;
        let turns = groups.chunk_by(|one, other| one == other).map(<[_]>::len).max().unwrap_or(0);
        require!(turns <= most, "{} let a backlog pass the group {:?}", task.invoked.name, task.group);
    }
    Ok(())
}
