//! Names that were probably meant as others.

use super::Settings;
use super::settings::{
    ALL, CONCURRENCY, GROUP_CONCURRENCY, GROUP_TASKS_PER_SECOND, LIMIT, LIMITS, TASKS_PER_SECOND, UNITS_PER_MINUTE,
};

const PREFIX: &str = "WORKER_";
/// A name may have one slip for each this many letters.
const LETTERS_PER_SLIP: usize = 4;

/// The one of `names` that `written` is closest to, if it is close.
pub(crate) fn nearest<'a>(written: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let slips = |name: &str| strsim::osa_distance(&written.to_ascii_lowercase(), &name.to_ascii_lowercase());
    names.into_iter().filter(|name| slips(name) <= name.len() / LETTERS_PER_SLIP).min_by_key(|name| slips(name))
}

/// A problem for each variable that looks like that of a limit which is unset. Any other may be a handler's own.
pub(super) fn mistyped_limits(settings: &Settings) -> Vec<String> {
    let limits = [
        CONCURRENCY.variable(),
        TASKS_PER_SECOND.variable(),
        UNITS_PER_MINUTE.variable(),
        GROUP_CONCURRENCY.variable(),
        GROUP_TASKS_PER_SECOND.variable(),
        LIMIT.variable(),
        LIMITS.variable(),
    ];
    let is_set = |name: &str| settings.get(name).is_some_and(|value| !value.trim().is_empty());
    let is_known = |name: &str| ALL.iter().any(|setting| setting.variable == name);
    let mut problems = Vec::new();
    for name in settings.keys().filter(|name| is_set(name) && !is_known(name)) {
        let written = name.get(PREFIX.len()..).unwrap_or_default().to_ascii_uppercase();
        let short_names = limits.map(|limit| &limit[PREFIX.len()..]);
        // TASKS_PER_MINUTE is a rate too, however many letters differ.
        let counts_the_same = |limit: &&str| {
            limit.rsplit_once('_').is_some_and(|(start, _)| start.ends_with("_PER") && written.starts_with(start))
        };
        let meant = short_names.into_iter().find(counts_the_same).or_else(|| nearest(&written, short_names));
        if let Some(meant) = meant.map(|meant| format!("{PREFIX}{meant}")).filter(|meant| !is_set(meant)) {
            problems.push(format!("{name} is not a setting, so it limits nothing: write {meant}, or rename it"));
        }
    }
    problems
}
