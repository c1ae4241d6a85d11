//! Turns written settings into values, and collects every problem on the way.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use super::Settings;
use crate::model::{Arn, Resource};

/// No execution lasts longer than a year.
const MAX_SECONDS: f64 = 31_536_000.0;

pub(super) struct Reader<'a> {
    settings: &'a Settings,
    known: BTreeSet<&'static str>,
    problems: Vec<String>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(settings: &'a Settings) -> Self {
        Self { settings, known: BTreeSet::new(), problems: Vec::new() }
    }

    /// Empty means unset, because CloudFormation passes empty strings.
    pub(super) fn text(&mut self, name: &'static str) -> Option<&'a str> {
        self.known.insert(name);
        self.settings.get(name).map(|text| text.trim()).filter(|text| !text.is_empty())
    }

    pub(super) fn reject(&mut self, name: &'static str, fix: impl Display) {
        let problem = match self.text(name) {
            Some(value) => format!("{name} is {value:?}: {fix}"),
            None => format!("{name} is not set: {fix}"),
        };
        self.problems.push(problem);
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

    pub(super) fn seconds(&mut self, name: &'static str, least: f64, default: u64) -> Duration {
        self.number(name, "a number of seconds, like 2.5,", least..=MAX_SECONDS)
            .map_or(Duration::from_secs(default), Duration::from_secs_f64)
    }

    pub(super) fn list(&mut self, name: &'static str) -> Vec<&'a str> {
        let items = self.text(name).unwrap_or_default().split(|c: char| c == ',' || c.is_whitespace());
        items.filter(|item| !item.is_empty()).collect()
    }

    pub(super) fn arns(&mut self, name: &'static str, resource: Resource) -> Vec<Arn> {
        let items = self.list(name);
        if items.is_empty() && self.text(name).is_some() {
            self.reject(name, format!("it holds no ARN; write {}", resource.pattern()));
        }
        let mut arns = Vec::new();
        for item in items {
            match Arn::parse(item, resource) {
                Some(arn) if arns.contains(&arn) => self.reject(name, format!("list {arn} only once")),
                Some(arn) => arns.push(arn),
                None => self.reject(name, format!("write {item:?} as {}", resource.pattern())),
            }
        }
        arns
    }

    /// Warnings for the names that no setting has asked for.
    pub(super) fn unknown_names(&self) -> Vec<String> {
        let known = self.known.iter().copied().collect::<Vec<_>>().join(", ");
        let unknown = self.settings.keys().filter(|name| !self.known.contains(name.as_str()));
        unknown.map(|name| format!("{name:?} is not a setting and is ignored. The settings are {known}")).collect()
    }

    pub(super) fn into_problems(self) -> Vec<String> {
        self.problems
    }
}
