//! Turns written settings into values, and collects every problem on the way.

use std::fmt::Display;

use super::Settings;
use super::entry::Entry;
use super::kinds::{Kind, Text};
use super::settings::{ALL, Setting};
use crate::model::{Arn, Resource};

pub(super) struct Reader {
    variables: Settings,
    /// The activity that is being read, if any. Its settings override the variables.
    entry: Option<Entry>,
    problems: Vec<String>,
}

impl Reader {
    pub(super) fn new(variables: &Settings) -> Self {
        Self { variables: variables.clone(), entry: None, problems: Vec::new() }
    }

    pub(super) fn with_entry<T>(&mut self, entry: Entry, read: impl FnOnce(&mut Self) -> T) -> T {
        self.entry = Some(entry);
        let value = read(self);
        self.entry = None;
        value
    }

    /// Whether the activity that is being read sets this in its own entry.
    pub(super) fn is_own<K>(&self, setting: &Setting<K>) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.settings.contains_key(setting.variable()))
    }

    pub(super) fn is_set<K>(&self, setting: &Setting<K>) -> bool {
        self.written(setting).is_some()
    }

    /// Keeps entries from falling back to a variable.
    pub(super) fn forget<K>(&mut self, setting: &Setting<K>) {
        self.variables.remove(setting.variable());
    }

    /// Empty means unset, because CloudFormation passes empty strings.
    fn written<K>(&self, setting: &Setting<K>) -> Option<&str> {
        let own = self.entry.as_ref().and_then(|entry| entry.settings.get(setting.variable()));
        let text = own.or(self.variables.get(setting.variable()))?.trim();
        if text.is_empty() { None } else { Some(text) }
    }

    /// The value, if the setting is set. A bad one is reported, and reads as unset.
    pub(super) fn optional<K: Kind>(&mut self, setting: &Setting<K>) -> Option<K::Value> {
        match setting.kind.parse(self.written(setting)?) {
            Ok(value) => Some(value),
            Err(fix) => {
                self.reject(setting, fix);
                None
            }
        }
    }

    /// The value of a setting that has a default.
    pub(super) fn value<K: Kind>(&mut self, setting: &Setting<K>) -> K::Value {
        let default = || setting.kind.parse(setting.declared.default).expect("a declared default should be valid");
        self.optional(setting).unwrap_or_else(default)
    }

    /// Where a setting comes from, and its value.
    pub(super) fn origin<K>(&self, setting: &Setting<K>) -> String {
        match (self.written(setting), &self.entry) {
            (Some(value), Some(entry)) if self.is_own(setting) => {
                format!("{}: {:?} is {value:?}", entry.label, setting.declared.key())
            }
            (Some(value), _) => format!("{setting} is {value:?}"),
            (None, Some(entry)) => format!("{setting} is not set for {}", entry.label),
            (None, None) => format!("{setting} is not set"),
        }
    }

    pub(super) fn reject<K>(&mut self, setting: &Setting<K>, fix: impl Display) {
        self.report(format!("{}: {fix}", self.origin(setting)));
    }

    /// Records a problem unless it is a repeat, since each activity reads the same variables again.
    pub(super) fn report(&mut self, problem: String) {
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    pub(super) fn list(&self, setting: &Setting<Text>) -> Vec<String> {
        let text = self.written(setting).unwrap_or_default();
        let items = text.split(|c: char| c == ',' || c.is_whitespace());
        items.filter(|item| !item.is_empty()).map(str::to_owned).collect()
    }

    pub(super) fn arns(&mut self, setting: &Setting<Text>, resource: Resource) -> Vec<Arn> {
        let items = self.list(setting);
        if items.is_empty() && self.is_set(setting) {
            self.reject(setting, format!("it holds no ARN; write {}", resource.pattern()));
        }
        let mut arns = Vec::new();
        for item in items {
            match Arn::parse(&item, resource) {
                Some(arn) if arns.contains(&arn) => self.reject(setting, format!("list {arn} only once")),
                Some(arn) => arns.push(arn),
                None => self.reject(setting, format!("write {item:?} as {}", resource.pattern())),
            }
        }
        arns
    }

    /// One state machine. `fix` is for a list of several.
    pub(super) fn machine(&mut self, setting: &Setting<Text>, fix: &str) -> Option<Arn> {
        let mut machines = self.arns(setting, Resource::StateMachine);
        if machines.len() > 1 {
            self.reject(setting, fix);
        }
        machines.pop()
    }

    /// Warnings for the variables that are no setting.
    pub(super) fn unknown_names(&self) -> Vec<String> {
        let mut known = Vec::from_iter(ALL.iter().map(|setting| setting.variable));
        known.sort_unstable();
        let unknown = self.variables.keys().filter(|name| !known.contains(&name.as_str()));
        let warning = |name| format!("{name:?} is not a setting and is ignored. The settings are {}", known.join(", "));
        unknown.map(warning).collect()
    }

    pub(super) fn into_problems(self) -> Vec<String> {
        self.problems
    }
}
