//! Finds names that are probably typing mistakes.

use super::Settings;
use super::settings::{
    ALL, CONCURRENCY, GROUP_CONCURRENCY, GROUP_TASKS_PER_SECOND, LIMIT, LIMITS, TASKS_PER_SECOND, UNITS_PER_MINUTE,
};

const PREFIX: &str = "WORKER_";
/// A name counts as close if its edit distance is at most one for each this many letters.
const LETTERS_PER_EDIT: usize = 4;

/// The one of `names` that `written` is closest to, if it is close.
pub(crate) fn nearest<'a>(written: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let distance = |name: &str| strsim::osa_distance(&written.to_ascii_lowercase(), &name.to_ascii_lowercase());
    names.into_iter().filter(|name| distance(name) <= name.len() / LETTERS_PER_EDIT).min_by_key(|name| distance(name))
}

/// Reports each unknown variable that looks like a misspelling of an unset limit. Other unknown variables are not
/// errors, because they may belong to the handler.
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
