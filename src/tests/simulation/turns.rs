//! No group starves: while its task is held and free to start, no other group gets many more turns.

use super::history::{Checked, Held, History, require};
use crate::stand_in::execution::Step;

pub(super) fn are_fair(history: &History, tasks: &[Held]) -> Checked {
    let scenario = &history.scenario;
    let is_plain = |task: &&Held| {
        task.own.groups == Some(Default::default()) && task.own.batch_size == 0 && !task.own.prepares_tasks()
    };
    let plain = Vec::from_iter(tasks.iter().filter(is_plain));
    // An operator may hold one group back, and so may a failure of its own. Nothing else may, whatever the faults.
    let has_orders = |task: &Held| scenario.commands.iter().any(|command| command.group.as_ref() == Some(&task.group));
    let has_failed = |task: &&&Held| task.run().is_some() && task.verdict != Some(&Step::Succeeded);
    let failed = Vec::from_iter(plain.iter().filter(has_failed));
    let is_sound = |task: &&&Held| !failed.iter().any(|it| it.group == task.group && it.received <= task.freed);
    for task in plain.iter().filter(is_sound).filter(|task| !has_orders(task)) {
        let is_beside = |other: &&&Held| std::ptr::eq(other.invoked, task.invoked) && other.own.arn == task.own.arn;
        let starts = plain.iter().filter(is_beside).filter_map(|other| Some((*other, other.got_its_slot()?)));
        let own_starts = starts.clone().filter(|(other, at)| other.group == task.group && *at >= task.received);
        // A task that was refused has left its lane, however long its report takes.
        let left = task.reports.first().map_or(task.freed, |report| report.began);
        let turn = own_starts.map(|(_, at)| at).fold(left, Ord::min);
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
