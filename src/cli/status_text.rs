//! What `status` prints for people.

use super::blocked::Blocked;
use super::error::CliResult;
use super::in_force::{InForce, Source};
use super::output::{one_line, print};
use super::status_report::{GroupStatus, Job, LimitStatus, LimitValues, Status, Until, WindowStatus};

pub(super) fn show(status: &Status) -> CliResult {
    // A cause includes an error's name, which comes from the user's code and may contain control characters.
    let text = |text: &Option<String>| one_line(text.as_deref().unwrap_or("`resume`"));
    let unknown = || if status.has_table { "not known" } else { "not known without WORKER_TABLE" }.to_owned();
    let lease = match &status.holder {
        Some(holder) => format!("held by {}, until {} unless it is renewed", text(&holder.name), text(&holder.until)),
        None if status.has_item => "free".to_owned(),
        None => unknown(),
    };
    let pause = match &status.pause {
        Some(pause) => format!("until {}: {}", text(&pause.until), text(&pause.cause)),
        None if status.breaker_open => {
            let error = one_line(status.breaker_error.as_deref().unwrap_or("failures in a row"));
            format!("none, but the circuit breaker is open after {error}, so the next task is a probe")
        }
        None if status.has_item => "none".to_owned(),
        None => unknown(),
    };
    let no_count = if status.has_machines { "not known" } else { "not known without WORKER_WATCH_ARNS" };
    let forecast = status.forecast.lines(no_count).join("\n  ");
    let blocked = match &status.blocked {
        Some(Blocked { reason, detail, until }) => {
            let until = until.as_ref().map(|until| format!(", until {until}")).unwrap_or_default();
            one_line(&format!("{reason}{until}: {detail}"))
        }
        None if status.has_item => "no".to_owned(),
        None => unknown(),
    };
    let name = status.name;
    let limit = override_line(&status.limits);
    let pace = learned_lines(status.pace, status.window.as_ref());
    print(format_args!(
        "{name}\n  {forecast}\n  blocked: {blocked}\n  pause:   {pause}{limit}{pace}\n  lease:   {lease}"
    ))?;
    for conclusion in &status.conclusions {
        print(format_args!("  errors:  {}", one_line(conclusion)))?;
    }
    show_in_force(&status.in_force)?;
    if status.throttled_inputs > 0 {
        print(format_args!("  inputs:  {} set aside, because the API throttles them", status.throttled_inputs))?;
    }
    if status.suspect_inputs > 0 {
        print(format_args!(
            "  inputs:  {} will run alone, because a worker died while it was running them",
            status.suspect_inputs
        ))?;
    }
    for machine in &status.unwatched {
        print(format_args!(
            "  unwatched: {machine} uses this activity but is not watched, so its tasks can wait an hour. Add it to \
             WORKER_WATCH_ARNS"
        ))?;
    }
    if let Some(groups) = status.groups.as_ref().filter(|_| status.has_item) {
        print(format_args!("  groups:  {} held back", groups.len()))?;
        groups.iter().try_for_each(show_group)?;
    }
    let Some(jobs) = &status.jobs else { return Ok(()) };
    print(format_args!("  jobs:    {} open", jobs.len()))?;
    jobs.iter().try_for_each(|Job { name, execution, seconds }| {
        print(format_args!("    {}, for {seconds} s", execution.as_ref().unwrap_or(name)))
    })
}

fn show_group(GroupStatus { value, limits, pause, breaker_open, pace, window }: &GroupStatus) -> CliResult {
    let paused = pause.as_ref().map(|Until { cause, until, .. }| {
        format!("paused until {}: {}", until.as_deref().unwrap_or("`resume`"), cause.as_deref().unwrap_or_default())
    });
    let reasons = [
        paused.or(breaker_open.then(|| "its circuit breaker is open, so its next task is a probe".to_owned())),
        limits.overridden.map(|_| super::limit::describe(&limits.overrides, limits.deployed)),
        pace.map(|pace| format!("{pace:.2} calls a second, learned from throttles")),
        window.as_ref().map(|window| window.detail.clone()),
    ];
    let reasons = one_line(&Vec::from_iter(reasons.into_iter().flatten()).join("; "));
    print(format_args!("    {value:?}: {reasons}"))
}

fn show_in_force(InForce { requeue, breaker_failures, heartbeat_seconds, input_errors, note }: &InForce) -> CliResult {
    let from = |source| match source {
        Source::Setting => "from a setting",
        Source::Machines => "from the watched state machines",
        Source::Default => "by default",
    };
    let or_off = |is_on: bool, value: String| if is_on { value } else { "off".to_owned() };
    let failures = or_off(breaker_failures.value > 0, format!("after {} failures", breaker_failures.value));
    let heartbeats = or_off(heartbeat_seconds.value > 0.0, format!("every {:.1} s", heartbeat_seconds.value));
    let mut lines = vec![
        format!("requeue: {}, {}", or_off(requeue.value, "on".to_owned()), from(requeue.source)),
        format!("breaker: {failures}, {}", from(breaker_failures.source)),
    ];
    for source in [Source::Setting, Source::Machines] {
        let names = Vec::from_iter(input_errors.iter().filter(|it| it.source == source).map(|it| it.value.as_str()));
        lines.extend((!names.is_empty()).then(|| format!("ignores: {}, {}", names.join(", "), from(source))));
    }
    lines.push(format!("heartbeats: {heartbeats}, {}", from(heartbeat_seconds.source)));
    lines.extend(note.iter().map(|note| format!("note:    {note}")));
    lines.iter().try_for_each(|line| print(format_args!("  {}", one_line(line))))
}

pub(super) fn show_limit(LimitStatus { name, limits, pace, window, .. }: &LimitStatus) -> CliResult {
    let values = limits.deployed.by_key().into_iter().filter_map(|(key, value)| Some(format!("{key} {}", value?)));
    let deployed = Vec::from_iter(values).join(", ");
    print(format_args!(
        "{name}, a named limit\n  shares:  {deployed}{}{}",
        override_line(limits),
        learned_lines(*pace, window.as_ref())
    ))
}

fn learned_lines(pace: Option<f64>, window: Option<&WindowStatus>) -> String {
    let pace = pace.map(|pace| format!("\n  pace:    {pace:.2} calls a second, learned from throttles"));
    pace.into_iter().chain(window.map(|window| format!("\n  window:  {}", window.detail))).collect()
}

/// The `limit:` line, or an empty string if no limit is overridden.
fn override_line(values: &LimitValues) -> String {
    let described = |_| format!("\n  limit:   {}", super::limit::describe(&values.overrides, values.deployed));
    values.overridden.map(described).unwrap_or_default()
}
