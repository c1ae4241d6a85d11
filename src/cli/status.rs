//! `status`: who polls each activity, what holds it up, and what waits.

use serde::Serialize;
use serde_json::json;

use super::fleet::{Fleet, Source, failed};
use super::holdup::{self, Blocked};
use super::{CliResult, print};
use crate::config::ActivitySpec;
use crate::lease::{Clock, Item, Millis, Request, time_of};
use crate::service::aws::Aws;
use crate::service::backlog::Backlog;

#[derive(clap::Args)]
pub(super) struct Options {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: Source,
}

/// Programs read this, so no field ever changes.
#[derive(Serialize)]
struct Status<'a> {
    name: &'a str,
    arn: &'a str,
    shared_limits: bool,
    holder: Option<Until>,
    pause: Option<Until>,
    breaker_open: bool,
    /// The latest error that keeps it open.
    breaker_error: Option<String>,
    /// The calls a second that the vendor's throttles have taught the worker.
    pace: Option<f64>,
    /// Why no task is claimed. Unknown without a table.
    blocked: Option<Blocked>,
    /// Unknown without watched machines.
    waiting: Option<Waiting>,
}

#[derive(Serialize)]
struct Until {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
    until: Option<String>,
}

#[derive(Serialize)]
struct Waiting {
    tasks: usize,
    longest_seconds: u64,
    at_least: bool,
}

pub(super) async fn run(options: Options) -> CliResult {
    let fleet = Fleet::find(&options.source).await?;
    let watched = &fleet.config.watched;
    let backlog = Aws::new(fleet.sdk.clone()).backlog(watched).await.map_err(failed)?;
    let mut statuses = Vec::new();
    for spec in &fleet.config.activities {
        let item = if fleet.config.table.is_some() { fleet.call(spec, &Request::Read).await? } else { None };
        statuses.push(status(spec, item, Some(&backlog).filter(|_| !watched.is_empty()), Clock::System.now()));
    }
    if options.json { print(json!({"activities": statuses})) } else { statuses.iter().try_for_each(show) }
}

fn status<'a>(spec: &'a ActivitySpec, item: Option<Item>, backlog: Option<&Backlog>, now: Millis) -> Status<'a> {
    let shared_limits = item.is_some();
    let mut item = item.unwrap_or_default();
    if spec.breaker_failures.is_none() {
        item.back_pressure.close_breaker();
    }
    let holder = item.live_holder(now);
    let pause = item.back_pressure.pause_at(now);
    let waiting = backlog.map(|backlog| {
        let since = backlog.waiting.get(spec.arn.as_str()).map_or(&[][..], Vec::as_slice);
        let longest_seconds = since.iter().map(|since| (now as f64 / 1_000.0 - since) as u64).max().unwrap_or(0);
        Waiting { tasks: since.len(), longest_seconds, at_least: backlog.is_partial }
    });
    Status {
        name: &spec.name,
        arn: spec.arn.as_str(),
        shared_limits,
        holder: holder.map(|it| Until { name: Some(it.owner.clone()), cause: None, until: Some(time_of(it.expires)) }),
        pause: pause.map(|it| Until { name: None, cause: Some(it.cause.clone()), until: it.until.map(time_of) }),
        breaker_open: item.back_pressure.breaker_pause.is_some(),
        breaker_error: item.back_pressure.breaker_error.clone(),
        pace: item.back_pressure.pace.as_ref().map(|pace| pace.per_second),
        blocked: if shared_limits { holdup::find(spec, &item, now) } else { None },
        waiting,
    }
}

fn show(status: &Status) -> CliResult {
    // A cause holds an error's name, which is a user's text.
    let text = |text: &Option<String>| text.as_deref().unwrap_or("`resume`").replace(char::is_control, " ");
    let unknown = || "not known without WORKER_TABLE".to_owned();
    let lease = match &status.holder {
        Some(holder) => format!("held by {}, until {} unless it is renewed", text(&holder.name), text(&holder.until)),
        None if status.shared_limits => "free".to_owned(),
        None => unknown(),
    };
    let pause = match &status.pause {
        Some(pause) => format!("until {}: {}", text(&pause.until), text(&pause.cause)),
        None if status.breaker_open => {
            let error = status.breaker_error.as_deref().unwrap_or("failures in a row").replace(char::is_control, " ");
            format!("none, but the breaker is open after {error}, and the next task probes")
        }
        None if status.shared_limits => "none".to_owned(),
        None => unknown(),
    };
    let waiting = match status.waiting {
        Some(Waiting { tasks: 0, at_least: false, .. }) => "no task".to_owned(),
        Some(Waiting { tasks, longest_seconds, at_least }) => {
            let at_least = if at_least { "at least " } else { "" };
            format!("{at_least}{tasks} task(s), the oldest for {at_least}{longest_seconds} s")
        }
        None => "not known without WORKER_WATCH_ARNS".to_owned(),
    };
    let blocked = match &status.blocked {
        Some(Blocked { reason, detail, until }) => {
            let until = until.as_ref().map(|until| format!(", until {until}")).unwrap_or_default();
            format!("{reason}{until}: {detail}").replace(char::is_control, " ")
        }
        None if status.shared_limits => "no".to_owned(),
        None => unknown(),
    };
    let name = status.name;
    let pace = status.pace.map(|pace| format!("\n  pace:    {pace:.2} calls a second, learned from throttles"));
    let pace = pace.unwrap_or_default();
    print(format_args!(
        "{name}\n  lease:   {lease}\n  pause:   {pause}{pace}\n  blocked: {blocked}\n  waiting: {waiting}"
    ))
}
