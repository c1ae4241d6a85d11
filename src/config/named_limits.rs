//! The named limits of `WORKER_LIMITS`, which several activities share.

use super::entries::{Fields, as_text};
use super::reader::Reader;
use super::settings::{LIMIT, LIMITS, REQUEUE};
use super::{ActivitySpec, Limits};

const EXAMPLE: &str = r#"{"api": {"concurrency": 3, "tasks_per_second": 5}}"#;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LimitSpec {
    pub(crate) name: String,
    pub(crate) limits: Limits,
}

impl LimitSpec {
    /// The key of the limit's item in the table.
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

/// Checks that the activity's named limit exists, that requeue is on for it, and that no limit has the activity's name.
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
