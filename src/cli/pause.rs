//! `pause` and `resume`.

use std::time::Duration;

use super::fleet::{Fleet, Source};
use super::{CliResult, print};
use crate::lease::{BackPressure, Clock, Pause, Request, millis};

#[derive(clap::Args)]
pub(super) struct Activities {
    /// An activity's name or ARN. Without one, every activity
    #[arg(value_name = "NAME")]
    name: Option<String>,
    #[command(flatten)]
    source: Source,
}

pub(super) async fn pause(activities: &Activities, time: Option<Duration>) -> CliResult {
    let until = time.map(|time| Clock::System.now().saturating_add(millis(time)));
    let pause = Pause { until, cause: "an operator paused it".to_owned() };
    let length = time.map_or("until `resume`".to_owned(), |time| format!("for {} s", time.as_secs_f64()));
    let done = format!("paused {length}. Workers stop claiming within 10 s, and finish the tasks in hand");
    change(activities, &done, |state| state.operator_pause = Some(pause.clone())).await
}

/// Ends a pause of any cause, and closes the breaker.
pub(super) async fn resume(activities: &Activities) -> CliResult {
    change(activities, "resumed. The next tick or wake-up drains it", |state| *state = BackPressure::default()).await
}

async fn change(activities: &Activities, done: &str, edit: impl Fn(&mut BackPressure)) -> CliResult {
    let fleet = Fleet::find(&activities.source).await?;
    let (all, name) = (&fleet.config.activities, activities.name.as_deref().map(str::trim));
    let chosen = Vec::from_iter(all.iter().filter(|spec| name.is_none_or(|name| spec.is_called(name))));
    if chosen.is_empty() {
        let names = Vec::from_iter(all.iter().map(|spec| spec.name.as_str())).join(", ");
        return Err(format!("the worker has no activity {:?}. It has {names}", name.unwrap_or_default()).into());
    }
    for spec in chosen {
        // A write fails its condition only when a worker's has just succeeded, and those are few.
        loop {
            let mut item = fleet.call(spec, &Request::Read).await?.unwrap_or_default();
            edit(&mut item.back_pressure);
            if fleet.call(spec, &Request::Write(Box::new(item))).await?.is_some() {
                break;
            }
        }
        print(format_args!("{}: {done}", spec.name))?;
    }
    Ok(())
}
