//! An operator's commands.

use std::time::Duration;

use fastrand::Rng;

use super::random::{one_in, pick, up_to};
use super::settings::{Settings, concurrency};
use crate::config::Limits;
use crate::lease::{BackPressure, Overrides, Pause, millis};
use crate::tests::queues::LIMIT_ID;
use crate::tests::rig::{EPOCH, secs};

/// By then the operator has reset and resumed everything.
const LAST_COMMAND: Duration = Duration::from_secs(850);

#[derive(Clone, Debug)]
pub(super) struct Command {
    pub(super) at: Duration,
    /// Of an activity's item, or of the named limit's.
    pub(super) id: String,
    pub(super) group: Option<String>,
    pub(super) action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    Limit(Limits, Option<Duration>),
    Reset,
    Pause(Option<Duration>),
    Resume,
}

/// In the order of their times.
pub(super) fn plan(random: &mut Rng, settings: &Settings) -> Vec<Command> {
    let mut commands = Vec::new();
    for _ in 0..random.u8(1..5) {
        let own = random.choice(&settings.activities).unwrap();
        let is_for_limit = own.weight.is_some() && one_in(random, 3);
        let id = if is_for_limit { LIMIT_ID.to_owned() } else { own.arn.to_string() };
        // `limit` refuses a concurrency below a batch, and a shared one over jobs.
        let slots = Some(concurrency(random).max(own.batch_size)).filter(|_| !(is_for_limit && settings.has_jobs()));
        let limits = match slots.filter(|_| random.bool()) {
            Some(slots) => Limits { concurrency: Some(slots), ..Limits::default() },
            None => Limits { tasks_per_second: Some(pick(random, [0.05, 0.5, 20.0])), ..Limits::default() },
        };
        let length = random.bool().then(|| up_to(random, secs(200)));
        let [limit, pause] = [Action::Limit(limits, length), Action::Pause(length)];
        let action = pick(random, [limit, limit, limit, pause, pause, Action::Reset, Action::Resume]);
        commands.push(Command { at: up_to(random, LAST_COMMAND - secs(200)), id: id.clone(), group: None, action });
        commands.extend([Action::Reset, Action::Resume].map(|action| Command {
            at: LAST_COMMAND,
            id: id.clone(),
            group: None,
            action,
        }));
    }
    commands.sort_by_key(|command| command.at);
    commands
}

/// Repeats each command for an activity with groups for one of those, at another time.
pub(super) fn add_for_groups(random: &mut Rng, settings: &Settings, commands: &mut Vec<Command>) {
    let group = Some(pick(random, ["0", "0", "1"]).to_owned());
    let has_groups = |id: &str| settings.activities.iter().any(|own| own.arn.as_str() == id && own.groups.is_some());
    for command in commands.clone().into_iter().filter(|command| has_groups(&command.id)) {
        let at = if command.at == LAST_COMMAND { command.at } else { up_to(random, LAST_COMMAND - secs(200)) };
        commands.push(Command { at, group: group.clone(), ..command });
    }
    commands.sort_by_key(|command| command.at);
}

/// What stands for a group where others have the id of their item.
pub(super) fn id_of_group(activity: &str, group: &str) -> String {
    format!("{activity}, group {group:?}")
}

impl Command {
    /// To resume an activity is to resume its groups too.
    fn concerns(&self, id: &str) -> bool {
        match &self.group {
            Some(group) => id == id_of_group(&self.id, group),
            None => id == self.id || (self.action == Action::Resume && id.starts_with(&format!("{},", self.id))),
        }
    }

    pub(super) fn apply(&self, state: &mut BackPressure) {
        let now = EPOCH + millis(self.at);
        let (group, end) =
            (self.group.as_deref(), |length: Option<Duration>| length.map(|length| now + millis(length)));
        match self.action {
            Action::Limit(limits, length) => {
                state.edit(group, now, |it| it.operator.overrides.set(limits, end(length), now))
            }
            Action::Reset => state.edit(group, now, |it| it.operator.overrides = Overrides::default()),
            Action::Pause(length) => {
                state.edit(group, now, |it| it.operator.pause = Some(Pause::by_operator(end(length))))
            }
            Action::Resume => state.resume(group, now),
        }
    }
}

/// What holds for one item from a moment on.
#[derive(Clone, Copy, Default)]
pub(super) struct Orders {
    pub(super) since: Duration,
    pub(super) limits: Limits,
    pub(super) is_paused: bool,
}

/// Each change, as the docs describe the commands. This uses none of the worker's own code.
pub(super) fn timeline(commands: &[Command], id: &str) -> Vec<Orders> {
    let commands = Vec::from_iter(commands.iter().filter(|command| command.concerns(id)));
    let end = |command: &Command| match command.action {
        Action::Limit(_, length) | Action::Pause(length) => length.map(|length| command.at + length),
        Action::Reset | Action::Resume => None,
    };
    let orders_at = |since: Duration| {
        let mut orders = Orders { since, ..Orders::default() };
        for command in commands.iter().filter(|command| command.at <= since) {
            let lasts = end(command).is_none_or(|end| end > since);
            match command.action {
                Action::Limit(Limits { concurrency: slots @ Some(_), .. }, _) => {
                    orders.limits.concurrency = slots.filter(|_| lasts)
                }
                Action::Limit(limits, _) => orders.limits.tasks_per_second = limits.tasks_per_second.filter(|_| lasts),
                Action::Reset => orders.limits = Limits::default(),
                Action::Pause(_) => orders.is_paused = lasts,
                Action::Resume => orders.is_paused = false,
            }
        }
        orders
    };
    let mut moments = Vec::from_iter(commands.iter().flat_map(|command| [Some(command.at), end(command)]).flatten());
    moments.push(Duration::ZERO);
    moments.sort();
    moments.into_iter().map(orders_at).collect()
}
