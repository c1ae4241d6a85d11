//! `demo`: one invocation against the embedded stand-in, through the real SDK over loopback.

use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::json;
use tracing::level_filters::LevelFilter;

use super::local::Stack;
use super::{CliResult, files, print, print_summary};
use crate::config::settings;
use crate::model::cut;
use crate::stand_in::execution::{Ending, Execution, Stage};
use crate::stand_in::http::Server;
use crate::telemetry::init_logging_at;
use crate::worker::Obey;

const TIMEOUT: Duration = Duration::from_secs(900);
const SHOWN_INPUT_BYTES: usize = 100;

pub(super) async fn run(tasks: Option<&Path>) -> CliResult {
    // Each result is shown below, so a log line for it would only be noise.
    init_logging_at(LevelFilter::ERROR);
    let tasks = match tasks {
        Some(path) => files::tasks(path)?,
        None => files::parse_tasks(include_str!("../../events/tasks.jsonl"))?,
    };
    let stack = Stack::new(json!({}))?;
    let server = Server::start(stack.stand_in.clone(), 0, Duration::ZERO).await?;
    let builder = super::builder().activity_arn(stack.activity.as_str()).release_arn(stack.release.as_str());
    let builder =
        builder.activities_json("").set(settings::ECHO, true).watch_arns("").wake_gate_arn("").metrics_namespace("off");
    let builder = builder.or_set(settings::POLL_SECONDS, 0.3).or_set(settings::HEARTBEAT_SECONDS, 0.5);
    let worker = builder.sdk_config(server.sdk_config()).build()?;
    worker.config().warnings.iter().for_each(|warning| super::print_error(format_args!("warning: {warning}")));

    let ids = tasks.into_iter().map(|input| stack.start(input.into())).collect::<Result<Vec<_>, _>>()?;
    print(format_args!(
        "Draining a queue of {} from a stand-in for Step Functions at {}\n",
        ids.len(),
        server.endpoint()
    ))?;
    let began = Instant::now();
    let result =
        worker.drain_until("{}".to_owned(), Some(TIMEOUT), std::future::pending(), Some(Obey::HangUpToo)).await;
    for id in ids {
        print(stack.stand_in.with(|model, _| show(id + 1, &model.executions[id])))?;
    }
    print(format_args!("\nThe invocation took {:.1} s. Its summary:", began.elapsed().as_secs_f64()))?;
    print_summary(result)
}

fn show(number: usize, execution: &Execution) -> String {
    let (verdict, result) = match (execution.ending(), &execution.stage) {
        (Some(Ending::Succeeded { output }), _) => ("succeeded", one_line(output)),
        (Some(Ending::Failed { error, cause }), _) => ("failed", one_line(&format!("{error}: {cause}"))),
        (_, Stage::Started { .. }) => ("open", "the task waits for whoever holds its token".to_owned()),
        _ => ("not run", "the invocation ended first".to_owned()),
    };
    let shown = cut(&execution.input, SHOWN_INPUT_BYTES);
    let more = if shown.len() < execution.input.len() { "…" } else { "" };
    let heartbeats = match execution.heartbeats {
        0 => String::new(),
        count => format!("  (heartbeats: {count})"),
    };
    format!("{number:>3}  {verdict:<9}  {}{more}{heartbeats}\n{:>15} {result}", one_line(shown), "->")
}

/// Keeps control characters away from the terminal.
fn one_line(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}
