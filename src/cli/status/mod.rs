//! `status`: whether each queue is healthy, when it will be done, and which executions are stuck. It shows whatever it
//! can read.

mod arrivals;
mod blocked;
mod console;
mod count;
mod details;
mod flow;
mod in_force;
mod limiting;
mod queue;
mod reading;
mod report;
mod state;
mod table;
mod words;

use std::io::{self, Write};
use std::time::Duration;

use super::error::CliResult;
use super::fleet::Fleet;
use super::output::{one_line, print};
use super::search;
use super::source::Source;
use crate::lease::{Clock, time_of};
use crate::worker::Builder;
use details::Depth;
use report::Report;

/// Refreshing more often would show little that is new: a worker stores its figures with its lease, every 20 seconds.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(super) struct Options {
    /// Show everything about every queue, including its lease and the rules in force
    #[arg(long, conflicts_with = "json")]
    details: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Keep refreshing the status until you press Ctrl-C, as often as the Step Functions quotas allow
    #[arg(long)]
    watch: bool,
    /// With --worker or --stack, don't search the account for state machines that use the worker's activities
    #[arg(long)]
    no_search: bool,
    #[command(flatten)]
    source: Source,
}

pub(super) async fn run(builder: Builder, options: Options) -> CliResult {
    let fleets = Fleet::find(builder, &options.source).await?;
    let search = search::for_fleets(&fleets, options.no_search).await;
    loop {
        let report = reading::read(&fleets, &search, &options.source, Clock::System).await;
        show(&report, &options)?;
        if !options.watch {
            return match report.is_incomplete {
                true => Err(format!("can't read {}", report.unread.join(", or ")).into()),
                false => Ok(()),
            };
        }
        let interval = report.rest.max(MIN_REFRESH_INTERVAL);
        let again = format!("\nAs of {}. Again in {} s.\n\n", time_of(Clock::System.now()), interval.as_secs());
        // Stop when the pipe closes, as it does once `head` has read enough.
        if io::stdout().write_all(if options.json { b"\n" } else { again.as_bytes() }).is_err() {
            return Ok(());
        }
        tokio::time::sleep(interval).await;
    }
}

fn show(report: &Report, options: &Options) -> CliResult {
    let depth = if options.details { Depth::Everything } else { Depth::Problem };
    print(if options.json { in_ascii(&serde_json::to_string(report)?) } else { as_text(report, depth) })
}

/// JSON allows characters that a terminal would act on, such as those that turn the direction of the text.
fn in_ascii(json: &str) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() && !byte.is_ascii_control() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escape).collect()
}

fn as_text(report: &Report, depth: Depth) -> String {
    let shows_all = depth == Depth::Everything;
    let mut paragraphs = vec![table::lines(&report.activities)];
    for status in report.activities.iter().filter(|status| shows_all || status.state.is_problem) {
        paragraphs.push(details::of_queue(status, depth));
    }
    if shows_all {
        paragraphs.extend(report.limits.iter().map(details::of_limit));
    }
    paragraphs.push(Vec::from_iter(report.unread.iter().map(|part| format!("can't read {}", one_line(part)))));
    paragraphs.retain(|lines| !lines.is_empty());
    Vec::from_iter(paragraphs.iter().map(|lines| lines.join("\n"))).join("\n\n")
}

/// What `status --worker shop-worker` would print on this clock, with `--json` and without.
#[cfg(all(test, feature = "cli"))]
pub(crate) async fn printed(builder: Builder, clock: Clock) -> (serde_json::Value, String) {
    let fleets = Fleet::find(builder, &Source::default()).await.unwrap();
    let search = search::find_users(&crate::service::aws::Aws::new(fleets[0].sdk.clone()), &fleets[0].config).await;
    let report = reading::read(&fleets, &search, &Source::of_worker("shop-worker"), clock).await;
    (serde_json::to_value(&report).unwrap(), as_text(&report, Depth::Problem))
}

#[cfg(test)]
mod tests {
    #[test]
    fn escaped_json_reads_the_same() {
        let value = serde_json::json!({"é": "\u{9b}\u{202e}\u{7f}\\😀"});
        let json = super::in_ascii(&value.to_string());
        assert!(json.bytes().all(|byte| byte.is_ascii_graphic()), "{json}");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap(), value);
    }
}
