//! `status`: who polls each activity, whether it is paused, and what waits.

use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;
use serde_json::json;

use super::fleet::{Fleet, Source, failed};
use super::{CliResult, print};
use crate::config::ActivitySpec;
use crate::lease::{Clock, Item, Millis, Request};
use crate::model::timestamp;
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
    let time = |at: Millis| timestamp::format(UNIX_EPOCH + Duration::from_secs(at / 1_000));
    let (shared_limits, item) = (item.is_some(), item.unwrap_or_default());
    let (holder, pause) = (item.live_holder(now), item.back_pressure.pause_at(now));
    let waiting = backlog.map(|backlog| {
        let since = backlog.waiting.get(spec.arn.as_str()).map_or(&[][..], Vec::as_slice);
        let longest_seconds = since.iter().map(|since| (now as f64 / 1_000.0 - since) as u64).max().unwrap_or(0);
        Waiting { tasks: since.len(), longest_seconds, at_least: backlog.is_partial }
    });
    Status {
        name: &spec.name,
        arn: spec.arn.as_str(),
        shared_limits,
        holder: holder.map(|it| Until { name: Some(it.owner.clone()), cause: None, until: time(it.expires) }),
        pause: pause.map(|it| Until { name: None, cause: Some(it.cause.clone()), until: it.until.and_then(time) }),
        breaker_open: item.back_pressure.breaker_pause.is_some(),
        waiting,
    }
}

fn show(status: &Status) -> CliResult {
    // A cause holds an error's name, which is a user's text.
    let text = |text: &Option<String>| text.as_deref().unwrap_or("`resume`").replace(char::is_control, " ");
    let unknown = || "not known without WORKER_TABLE".to_owned();
    let lease = match &status.holder {
        Some(holder) => format!("held by {}, until {} at the latest", text(&holder.name), text(&holder.until)),
        None if status.shared_limits => "free".to_owned(),
        None => unknown(),
    };
    let pause = match &status.pause {
        Some(pause) => format!("until {}: {}", text(&pause.until), text(&pause.cause)),
        None if status.breaker_open => "none, but the breaker is open and the next task probes".to_owned(),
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
    print(format_args!("{}\n  lease:   {lease}\n  pause:   {pause}\n  waiting: {waiting}", status.name))
}
