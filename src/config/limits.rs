//! The three limits that a vendor sets, and the named limits of `WORKER_LIMITS`, which activities share.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ActivitySpec;
use super::entries::{Fields, as_text};
use super::kinds::Kind;
use super::reader::Reader;
use super::settings::{CONCURRENCY, LIMIT, LIMITS, REQUEUE, TASKS_PER_SECOND, UNITS_PER_MINUTE};

/// A task that has waited this long for its start is requeued.
pub(crate) const LONGEST_WAIT_FOR_TURN: Duration = Duration::from_secs(60);
const EXAMPLE: &str = r#"{"api": {"concurrency": 3, "tasks_per_second": 5}}"#;
const KEYS: &str = "concurrency, tasks_per_second and units_per_minute";

/// An override keeps this in the table, so its fields are stored data.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Limits {
    pub(crate) concurrency: Option<usize>,
    pub(crate) tasks_per_second: Option<f64>,
    pub(crate) units_per_minute: Option<f64>,
}

impl Limits {
    /// These, and where there is none, those of `other`.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            concurrency: self.concurrency.or(other.concurrency),
            tasks_per_second: self.tasks_per_second.or(other.tasks_per_second),
            units_per_minute: self.units_per_minute.or(other.units_per_minute),
        }
    }

    /// Sets one by its key, within the bounds of its setting. The error is the fix.
    pub(crate) fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
        let text = text.trim();
        match key {
            "concurrency" => self.concurrency = Some(CONCURRENCY.kind.parse(text)?),
            "tasks_per_second" => self.tasks_per_second = Some(TASKS_PER_SECOND.kind.parse(text)?),
            "units_per_minute" => self.units_per_minute = Some(UNITS_PER_MINUTE.kind.parse(text)?),
            _ => return Err(format!("the keys are {KEYS}")),
        }
        Ok(())
    }

    /// Whether settings could have given these.
    pub(crate) fn is_within_bounds(self) -> bool {
        let is_allowed = |key, value: f64| Self::default().set(key, &value.to_string()).is_ok();
        self.by_key().into_iter().all(|(key, value)| value.is_none_or(|value| is_allowed(key, value)))
    }

    /// Each of these beside its deployed value, as `concurrency 2 (deployed: 8)`.
    pub(crate) fn each_beside(self, deployed: Self) -> [Option<String>; 3] {
        std::array::from_fn(|index| {
            let (key, own) = self.by_key()[index];
            let deployed = deployed.by_key()[index].1.map_or("none".to_owned(), |value| value.to_string());
            Some(format!("{key} {} (deployed: {deployed})", own?))
        })
    }

    pub(crate) fn by_key(self) -> [(&'static str, Option<f64>); 3] {
        [
            ("concurrency", self.concurrency.map(|slots| slots as f64)),
            ("tasks_per_second", self.tasks_per_second),
            ("units_per_minute", self.units_per_minute),
        ]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LimitSpec {
    pub(crate) name: String,
    pub(crate) limits: Limits,
}

impl LimitSpec {
    /// Of its item in the table.
    pub(crate) fn id(&self) -> String {
        Self::id_of(&self.name)
    }

    pub(crate) fn id_of(name: &str) -> String {
        format!("limit:{name}")
    }

    pub(crate) fn covers(&self, activity: &ActivitySpec) -> bool {
        activity.limit.as_ref() == Some(&self.name)
    }
}

pub(super) fn read(reader: &mut Reader) -> Vec<LimitSpec> {
    let Some(text) = reader.optional(&LIMITS) else { return Vec::new() };
    let written: Fields<Fields> = match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
        Ok(written) => written,
        Err(error) => {
            reader.report(format!("{LIMITS} can't be read ({error}): write a JSON object like {EXAMPLE}"));
            return Vec::new();
        }
    };
    let mut specs: Vec<LimitSpec> = Vec::new();
    for (name, fields) in written.0 {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        if !(1..=80).contains(&name.len()) || !name.chars().all(is_allowed) {
            reader.report(format!("{LIMITS} has the name {name:?}: use 1 to 80 letters, digits and -_."));
        }
        if specs.iter().any(|earlier| earlier.name == name) {
            reader.report(format!("{LIMITS} has {name:?} twice: keep one"));
        }
        specs.push(LimitSpec { limits: read_one(reader, &name, &fields), name });
    }
    specs
}

fn read_one(reader: &mut Reader, name: &str, Fields(fields): &Fields) -> Limits {
    let mut limits = Limits::default();
    for (index, (key, value)) in fields.iter().enumerate() {
        let text = as_text(value, false).unwrap_or_else(|| value.to_string());
        if fields[..index].iter().any(|(earlier, _)| earlier == key) {
            reader.report(format!("{LIMITS}: {name:?} has {key:?} twice: keep one"));
        } else if !text.is_empty()
            && let Err(fix) = limits.set(key, &text)
        {
            reader.report(format!("{LIMITS}: {key:?} of {name:?} is {value}: {fix}"));
        }
    }
    limits
}

/// What an activity needs for the limits that it is under.
pub(super) fn check_activity(reader: &mut Reader, activity: &ActivitySpec, all: &[LimitSpec]) {
    let name = &activity.name;
    if let Some(same) = all.iter().find(|limit| limit.name.eq_ignore_ascii_case(name)) {
        reader.report(format!("{LIMITS}: {:?} is also an activity's name: give the limit a different name", same.name));
    }
    let shared = all.iter().find(|limit| limit.covers(activity));
    match (&activity.limit, shared) {
        (Some(wanted), None) => {
            reader.report(format!(
                "{LIMIT} of {name} is {wanted:?}, and {LIMITS} has no such name: add it, as in {EXAMPLE}"
            ));
        }
        (Some(_), Some(_)) if activity.given.requeues != Some(true) => reader.report(format!(
            "{name} is under a named limit, so a task that can't start in time has to be requeued: set {REQUEUE}=true"
        )),
        _ => {}
    }
}
