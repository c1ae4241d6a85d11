//! Counts failures in a row, in the order in which their tasks started.
//!
//! Results come in another order, since a failure is often quicker than a success. So a task that is
//! still running parts the failures before it from those after it, until it has ended too.

use std::collections::BTreeMap;

/// The tasks since the last one that succeeded, by their numbers. Failures before the first task that is
/// still running are `settled`: the caller keeps that count, since it passes to the next holder.
#[derive(Default)]
pub(super) struct InARow(BTreeMap<u64, Entry>);

#[derive(Clone, Copy)]
enum Entry {
    Running,
    /// This many in a row. Two of these are never neighbours, and none comes first.
    Failed(u32),
}

impl InARow {
    pub(super) fn started(&mut self, number: u64) {
        self.0.insert(number, Entry::Running);
    }

    pub(super) fn forget_all(&mut self) {
        self.0.clear();
    }

    /// Whatever started before a success is over.
    pub(super) fn succeeded(&mut self, number: u64, settled: &mut u32) {
        if !self.0.contains_key(&number) {
            return;
        }
        while self.0.first_key_value().is_some_and(|(first, _)| *first < number) {
            self.0.pop_first();
        }
        *settled = 0;
        self.ended(number, 0, settled);
    }

    /// A task has ended with this many failures, 1 or 0. Returns the length of the row that it is in.
    pub(super) fn ended(&mut self, number: u64, failures: u32, settled: &mut u32) -> u32 {
        if self.0.remove(&number).is_none() {
            return 0;
        }
        let mut row = failures;
        if let Some((&after, &Entry::Failed(more))) = self.0.range(number..).next() {
            self.0.remove(&after);
            row += more;
        }
        match self.0.range_mut(..number).next_back() {
            None => {
                *settled += row;
                *settled
            }
            Some((_, Entry::Failed(before))) => {
                *before += row;
                *before
            }
            Some((_, Entry::Running)) => {
                if row > 0 {
                    self.0.insert(number, Entry::Failed(row));
                }
                row
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Against the plain definition, for tasks that end in any order.
    #[test]
    fn a_row_is_the_failures_around_a_task_up_to_a_running_one_unless_a_later_one_has_succeeded() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..300 {
            let mut rows = InARow::default();
            let mut settled = 0;
            let mut order = Vec::from_iter(0..12);
            order.iter().for_each(|number| rows.started(*number as u64));
            random.shuffle(&mut order);
            // `r` is running, `s` a success, `f` a failure, and `n` says nothing.
            let mut tasks = ['r'; 12];
            for number in order {
                tasks[number] = random.choice(['s', 'f', 'f', 'f', 'f', 'n']).unwrap();
                if tasks[number] == 's' {
                    rows.succeeded(number as u64, &mut settled);
                    continue;
                }
                let is_in_row = |task: &&char| matches!(task, 'f' | 'n');
                let before = tasks[..number].iter().rev().take_while(is_in_row);
                let row = before.chain(tasks[number..].iter().take_while(is_in_row)).filter(|task| **task == 'f');
                let expected = if tasks[number..].contains(&'s') { 0 } else { row.count() as u32 };
                assert_eq!(rows.ended(number as u64, u32::from(tasks[number] == 'f'), &mut settled), expected);
            }
        }
    }
}
