//! `status`: who polls each activity, what holds it up, and what waits.

use serde::Serialize;
use serde_json::json;

use super::fleet::{Fleet, Source, Target, failed};
use super::holdup::{self, Blocked};
use super::{CliResult, print};
use crate::config::{ActivitySpec, LimitSpec, Limits};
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
    #[serde(flatten)]
    limits: LimitValues,
    /// The named limit that it is under.
    limit: Option<&'a str>,
    /// Why no task is claimed. Unknown without a table.
    blocked: Option<Blocked>,
    /// Unknown without watched machines.
    waiting: Option<Waiting>,
}

#[derive(Serialize)]
struct LimitStatus<'a> {
    name: &'a str,
    #[serde(flatten)]
    limits: LimitValues,
    pause: Option<Until>,
    pace: Option<f64>,
}

#[derive(Serialize)]
struct LimitValues {
    deployed: Limits,
    /// What `limit` has set.
    overridden: Option<Limits>,
    overridden_until: Option<String>,
}

impl LimitValues {
    fn of(deployed: Limits, item: &Item, now: Millis) -> Self {
        let current = item.back_pressure.override_at(now);
        Self {
            deployed,
            overridden: current.map(|it| it.limits),
            overridden_until: current.and_then(|it| it.until).map(time_of),
        }
    }

    /// Nothing without an override.
    fn line(&self) -> String {
        let Some(limits) = self.overridden else { return String::new() };
        let until = self.overridden_until.as_deref().unwrap_or("`limit --reset`");
        format!("\n  limit:   {}, until {until}", limits.beside(self.deployed))
    }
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
    let backlog = (!watched.is_empty()).then_some(&backlog);
    let read = async |target| match fleet.config.table {
        Some(_) => fleet.call(target, &Request::Read).await,
        None => Ok(None),
    };
    let mut shared = Vec::new();
    for spec in &fleet.config.limits {
        shared.push((spec, read(Target::Limit(spec)).await?.unwrap_or_default()));
    }
    let mut activities = Vec::new();
    for spec in &fleet.config.activities {
        let shared = shared.iter().find(|(limit, _)| limit.covers(spec)).map(|(_, item)| item);
        activities.push(status(spec, read(Target::Activity(spec)).await?, shared, backlog, Clock::System.now()));
    }
    let limits = Vec::from_iter(shared.iter().map(|(spec, item)| limit_status(spec, item, Clock::System.now())));
    if options.json {
        return print(json!({"activities": activities, "limits": limits}));
    }
    activities.iter().try_for_each(show)?;
    limits.iter().try_for_each(show_limit)
}

fn limit_status<'a>(spec: &'a LimitSpec, item: &Item, now: Millis) -> LimitStatus<'a> {
    LimitStatus {
        name: &spec.name,
        limits: LimitValues::of(spec.limits, item, now),
        pause: pause_of(item, now),
        pace: item.back_pressure.pace.as_ref().map(|pace| pace.per_second),
    }
}

fn pause_of(item: &Item, now: Millis) -> Option<Until> {
    let pause = item.back_pressure.pause_at(now)?;
    Some(Until { name: None, cause: Some(pause.cause.clone()), until: pause.until.map(time_of) })
}

/// `shared` is the item of its named limit.
fn status<'a>(
    spec: &'a ActivitySpec,
    item: Option<Item>,
    shared: Option<&Item>,
    backlog: Option<&Backlog>,
    now: Millis,
) -> Status<'a> {
    let shared_limits = item.is_some();
    let mut item = item.unwrap_or_default();
    if spec.breaker_failures.is_none() {
        item.back_pressure.close_breaker();
    }
    let holder = item.live_holder(now);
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
        pause: pause_of(&item, now).or_else(|| pause_of(shared?, now)),
        breaker_open: item.back_pressure.breaker_pause.is_some(),
        breaker_error: item.back_pressure.breaker_error.clone(),
        pace: item.back_pressure.pace.as_ref().map(|pace| pace.per_second),
        limits: LimitValues::of(spec.limits(), &item, now),
        limit: spec.limit.as_deref(),
        blocked: if shared_limits { holdup::find(spec, &item, shared, now) } else { None },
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
    let limit = status.limits.line();
    let pace = pace_line(status.pace);
    print(format_args!(
        "{name}\n  lease:   {lease}\n  pause:   {pause}{limit}{pace}\n  blocked: {blocked}\n  waiting: {waiting}"
    ))
}

fn show_limit(LimitStatus { name, limits, pace, .. }: &LimitStatus) -> CliResult {
    let values = limits.deployed.by_key().into_iter().filter_map(|(key, value)| Some(format!("{key} {}", value?)));
    let deployed = Vec::from_iter(values).join(", ");
    print(format_args!("{name}, a named limit\n  shares:  {deployed}{}{}", limits.line(), pace_line(*pace)))
}

fn pace_line(pace: Option<f64>) -> String {
    pace.map(|pace| format!("\n  pace:    {pace:.2} calls a second, learned from throttles")).unwrap_or_default()
}
