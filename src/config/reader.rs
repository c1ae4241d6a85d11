//! Turns written settings into values, and collects every problem on the way.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use super::Settings;
use super::entries::Entry;
use super::names::{PER_ACTIVITY, key};
use crate::model::{Arn, Resource};

/// No execution lasts longer than a year.
const MAX_SECONDS: f64 = 31_536_000.0;

pub(super) struct Reader {
    variables: Settings,
    /// While there is one, its settings come before the variables.
    entry: Option<Entry>,
    known: BTreeSet<&'static str>,
    problems: Vec<String>,
}

impl Reader {
    pub(super) fn new(variables: &Settings) -> Self {
        let known = PER_ACTIVITY.iter().copied().collect();
        Self { variables: variables.clone(), entry: None, known, problems: Vec::new() }
    }

    pub(super) fn with_entry<T>(&mut self, entry: Entry, read: impl FnOnce(&mut Self) -> T) -> T {
        self.entry = Some(entry);
        let value = read(self);
        self.entry = None;
        value
    }

    /// Whether the entry in hand sets this itself.
    pub(super) fn is_own(&self, name: &str) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.settings.contains_key(name))
    }

    /// Keeps entries from falling back to a variable.
    pub(super) fn forget(&mut self, name: &str) {
        self.variables.remove(name);
    }

    /// Empty means unset, because CloudFormation passes empty strings.
    pub(super) fn text(&mut self, name: &'static str) -> Option<String> {
        self.known.insert(name);
        let own = self.entry.as_ref().and_then(|entry| entry.settings.get(name));
        own.or(self.variables.get(name)).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// Where a setting comes from, and its value.
    pub(super) fn origin(&mut self, name: &'static str) -> String {
        match (self.text(name), &self.entry) {
            (Some(value), Some(entry)) if self.is_own(name) => format!("{}: {:?} is {value:?}", entry.label, key(name)),
            (Some(value), _) => format!("{name} is {value:?}"),
            (None, Some(entry)) => format!("{name} is not set for {}", entry.label),
            (None, None) => format!("{name} is not set"),
        }
    }

    pub(super) fn reject(&mut self, name: &'static str, fix: impl Display) {
        let problem = format!("{}: {fix}", self.origin(name));
        self.report(problem);
    }

    /// A bad variable is met once for each activity, and reported once.
    pub(super) fn report(&mut self, problem: String) {
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    pub(super) fn number<T>(&mut self, name: &'static str, what: &str, range: RangeInclusive<T>) -> Option<T>
    where
        T: FromStr + PartialOrd + Display,
    {
        let value = self.text(name)?.parse().ok().filter(|value| range.contains(value));
        if value.is_none() {
            self.reject(name, format!("use {what} from {} to {}", range.start(), range.end()));
        }
        value
    }

    pub(super) fn count(&mut self, name: &'static str, most: usize) -> Option<usize> {
        self.number(name, "a whole number", 1..=most)
    }

    pub(super) fn seconds(&mut self, name: &'static str, least: f64) -> Option<Duration> {
        self.number(name, "a number of seconds, like 2.5,", least..=MAX_SECONDS).map(Duration::from_secs_f64)
    }

    pub(super) fn flag(&mut self, name: &'static str) -> Option<bool> {
        let value = self.text(name)?.to_ascii_lowercase().parse().ok();
        if value.is_none() {
            self.reject(name, "use true or false");
        }
        value
    }

    pub(super) fn list(&mut self, name: &'static str) -> Vec<String> {
        let text = self.text(name).unwrap_or_default();
        text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty()).map(str::to_owned).collect()
    }

    pub(super) fn arns(&mut self, name: &'static str, resource: Resource) -> Vec<Arn> {
        let items = self.list(name);
        if items.is_empty() && self.text(name).is_some() {
            self.reject(name, format!("it holds no ARN; write {}", resource.pattern()));
        }
        let mut arns = Vec::new();
        for item in items {
            match Arn::parse(&item, resource) {
                Some(arn) if arns.contains(&arn) => self.reject(name, format!("list {arn} only once")),
                Some(arn) => arns.push(arn),
                None => self.reject(name, format!("write {item:?} as {}", resource.pattern())),
            }
        }
        arns
    }

    /// One state machine. `fix` is for a list of several.
    pub(super) fn arn(&mut self, name: &'static str, fix: &str) -> Option<Arn> {
        let mut machines = self.arns(name, Resource::StateMachine);
        if machines.len() > 1 {
            self.reject(name, fix);
        }
        machines.pop()
    }

    /// Warnings for the names that no setting has asked for.
    pub(super) fn unknown_names(&self) -> Vec<String> {
        let known = self.known.iter().copied().collect::<Vec<_>>().join(", ");
        let unknown = self.variables.keys().filter(|name| !self.known.contains(name.as_str()));
        unknown.map(|name| format!("{name:?} is not a setting and is ignored. The settings are {known}")).collect()
    }

    pub(super) fn into_problems(self) -> Vec<String> {
        self.problems
    }
}
