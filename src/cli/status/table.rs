//! The table of queues that `status` begins with.

use super::report::Status;
use super::words::{number, rate, span};
use crate::cli::output::one_line;

const HEADINGS: [&str; 7] = ["QUEUE", "WAITING", "OLDEST", "RUNNING", "IN/s", "OUT/s", "STATE"];
const UNKNOWN: &str = "?";

pub(super) fn lines(queues: &[Status]) -> Vec<String> {
    let rows = Vec::from_iter([HEADINGS.map(str::to_owned)].into_iter().chain(queues.iter().map(row)));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |[name, figures @ .., state]: &[String; 7]| {
        let figures = figures.iter().zip(1..).map(|(figure, column)| format!("{figure:>0$}", width(column)));
        format!("{name:<0$}  {1}  {state}", width(0), Vec::from_iter(figures).join("  "))
    };
    rows.iter().map(line).collect()
}

fn row(status: &Status) -> [String; 7] {
    let or_unknown = |text: Option<String>| text.unwrap_or(UNKNOWN.to_owned());
    let waiting = status.waiting.map(|waiting| {
        let (about, or_more) = (if waiting.estimate { "~" } else { "" }, if waiting.at_least { "+" } else { "" });
        format!("{about}{}{or_more}", number(waiting.tasks))
    });
    let oldest = status.waiting.map(|_| status.oldest.first().map_or("-".to_owned(), |it| span(it.seconds)));
    // Both counts are uncertain together, since a task that the worker has taken belongs to one or the other.
    let about = if status.waiting.is_some_and(|waiting| waiting.estimate) { "~" } else { "" };
    [
        one_line(status.label),
        or_unknown(waiting),
        or_unknown(oldest),
        format!("{about}{}/{}", or_unknown(status.running.map(number)), status.slots),
        or_unknown(status.arrivals_per_second.map(rate)),
        or_unknown(status.departures_per_second.map(rate)),
        one_line(&status.state.text),
    ]
}
