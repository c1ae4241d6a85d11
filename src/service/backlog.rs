//! How many tasks wait. AWS has no call for that, so it is read from the histories of running executions: from all of
//! them if they are few, and otherwise from an even sample.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use aws_sdk_sfn::types::ExecutionStatus;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use super::aws::Aws;
use super::histories::PAGE;
use super::waiting::{self, Waits};
use super::{Read, ServiceError};
use crate::model::Arn;

/// Where quotas are smallest, an account may make 100 ListExecutions calls at once, and 400 for histories. Each
/// machine gets one page in any case.
const MOST_PAGES: usize = 55;
const OF_MACHINES: Round =
    Round { histories: 200, listed_by: Duration::from_secs(8), read_by: Duration::from_secs(11) };
const OF_MAP_RUNS: Round =
    Round { histories: 100, listed_by: Duration::from_secs(12), read_by: Duration::from_secs(13) };
const MOST_MAP_RUNS: usize = 10;
const LISTS_AT_ONCE: usize = 8;
const HISTORIES_AT_ONCE: usize = 20;
/// For a count that is repeated: half of what those quotas refill, which is 2 and 20 a second, and 1 for a Map's run.
const TIME_PER_PAGE: Duration = Duration::from_secs(1);
const TIME_PER_HISTORY: Duration = Duration::from_millis(100);
const TIME_PER_MAP_RUN: Duration = Duration::from_secs(2);

/// What one round of reading may take. Its times count from the start of the first.
struct Round {
    histories: usize,
    listed_by: Duration,
    read_by: Duration,
}

#[derive(Default)]
pub(crate) struct Backlog {
    /// By activity ARN.
    pub(crate) waiting: BTreeMap<String, Count>,
    pub(crate) is_estimate: bool,
    /// Some executions or events went unread, so there may be more.
    pub(crate) is_partial: bool,
    /// Whether anything could be read.
    pub(crate) is_known: bool,
    /// For each machine that met one, an error with its action.
    pub(crate) unread: BTreeMap<Arn, (&'static str, ServiceError)>,
    /// Until the quotas allow the next count.
    pub(crate) rest: Duration,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Count {
    pub(crate) tasks: f64,
    /// Of the task that has waited longest among those that were seen, in seconds since 1970.
    pub(crate) since: Option<f64>,
}

/// Executions that are listed together: a machine's, or those of one run of its distributed Map.
#[derive(Clone)]
struct Source {
    machine: Arn,
    map_run: Option<String>,
    /// How many such sources it stands for.
    weight: f64,
}

struct Listed {
    source: Source,
    /// Newest first.
    running: Vec<String>,
    pending: usize,
    is_whole: bool,
}

struct Census<'a> {
    service: &'a Aws,
    began: Instant,
    pages: Cell<usize>,
    histories: Cell<usize>,
}

impl Aws {
    pub(crate) async fn backlog(&self, machines: &[Arn]) -> Backlog {
        let census = Census { service: self, began: Instant::now(), pages: Cell::new(0), histories: Cell::new(0) };
        let mut backlog = Backlog::default();
        let sources = machines.iter().map(|machine| Source { machine: machine.clone(), map_run: None, weight: 1.0 });
        let open_runs = census.count(sources.collect(), &OF_MACHINES, &mut backlog).await;

        let mut map_runs = Vec::from_iter(evenly(&open_runs, MOST_MAP_RUNS).cloned());
        let weight = |sources: &[Source]| sources.iter().map(|source| source.weight).sum::<f64>();
        let scale = weight(&open_runs) / weight(&map_runs);
        map_runs.iter_mut().for_each(|source| source.weight *= scale);
        backlog.is_estimate |= map_runs.len() < open_runs.len();
        backlog.rest = TIME_PER_MAP_RUN * map_runs.len() as u32;
        let nested_runs = census.count(map_runs, &OF_MAP_RUNS, &mut backlog).await;
        backlog.is_partial |= !nested_runs.is_empty();

        let [pages, histories] = [census.pages, census.histories].map(|calls| calls.get() as u32);
        backlog.rest = backlog.rest.max(TIME_PER_PAGE * pages).max(TIME_PER_HISTORY * histories);
        backlog
    }
}

impl Census<'_> {
    /// Adds the tasks of these sources, and returns the runs of distributed Maps that they wait for.
    async fn count(&self, sources: Vec<Source>, round: &Round, backlog: &mut Backlog) -> Vec<Source> {
        let listing = stream::iter(&sources).map(|source| self.list(source, self.began + round.listed_by));
        let mut lists = Vec::new();
        for (source, listed) in sources.iter().zip(listing.buffered(LISTS_AT_ONCE).collect::<Vec<_>>().await) {
            lists.extend(backlog.unless_unread(source, listed));
        }

        // Each source gets its share of the histories, and with few executions a long history gets further pages.
        let running: usize = lists.iter().map(|listed| listed.running.len()).sum();
        let share = |listed: &Listed| (round.histories * listed.running.len()).div_ceil(running.max(1));
        let pages_each = (round.histories / running.max(1)).max(1);
        let sample = lists.iter().enumerate().flat_map(|(place, listed)| {
            evenly(&listed.running, share(listed)).map(move |execution| (place, &listed.source, execution))
        });
        let reading = stream::iter(sample).map(async |(place, source, execution)| {
            let read = self.history(source.machine.region(), execution, pages_each);
            (place, in_time("states:GetExecutionHistory", self.began + round.read_by, read).await)
        });
        let mut read = Vec::from_iter(lists.iter().map(|_| Vec::new()));
        for (place, history) in reading.buffer_unordered(HISTORIES_AT_ONCE).collect::<Vec<_>>().await {
            if let Some((waits, is_whole)) = backlog.unless_unread(&lists[place].source, history) {
                backlog.is_partial |= !is_whole;
                read[place].push(waits);
            }
        }
        lists.iter().zip(read).flat_map(|(listed, read)| backlog.add(listed, read)).collect()
    }

    async fn list(&self, source: &Source, end: Instant) -> Read<Listed> {
        let Source { machine, map_run, .. } = source;
        let mut listed = Listed { source: source.clone(), running: Vec::new(), pending: 0, is_whole: false };
        if let Some(map_run) = map_run {
            listed.pending =
                in_time("states:DescribeMapRun", end, self.service.pending_in(machine.region(), map_run)).await?;
        }
        let mut next = None;
        loop {
            self.pages.update(|pages| pages + 1);
            let page = self.service.executions(machine, map_run.as_deref(), ExecutionStatus::Running, next);
            let page = match in_time("states:ListExecutions", end, page).await {
                Err(_) if !listed.running.is_empty() => return Ok(listed),
                page => page?,
            };
            listed.running.extend(page.items.into_iter().map(|item| item.execution_arn));
            listed.is_whole = page.next.is_none();
            if listed.is_whole || self.pages.get() >= MOST_PAGES {
                return Ok(listed);
            }
            next = page.next;
        }
    }

    /// With whether these pages held all of it.
    async fn history(&self, region: &str, execution: &str, most_pages: usize) -> Read<(Waits, bool)> {
        let (mut events, mut next) = (Vec::new(), None);
        for _ in 0..most_pages {
            self.histories.update(|histories| histories + 1);
            let page = self.service.events(region, execution, PAGE, next).await?;
            events.extend(page.items);
            next = page.next;
            if next.is_none() {
                break;
            }
        }
        events.sort_by_key(|event| event.id);
        Ok((waiting::read(&events), next.is_none()))
    }
}

impl Backlog {
    fn unless_unread<T>(&mut self, source: &Source, read: Read<T>) -> Option<T> {
        let error = match read {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        self.is_partial = true;
        self.unread.entry(source.machine.clone()).or_insert(error);
        None
    }

    /// Lets the histories that were read stand for all that were listed. Returns the runs that they wait for.
    fn add(&mut self, listed: &Listed, read: Vec<Waits>) -> Vec<Source> {
        let Listed { source, running, pending, is_whole } = listed;
        self.is_known |= running.is_empty() || !read.is_empty();
        self.is_estimate |= read.len() < running.len() || *pending > 0;
        let activities = BTreeSet::from_iter(read.iter().flat_map(|waits| &waits.activities));
        self.is_partial |= !is_whole || (*pending > 0 && activities.is_empty());
        for activity in activities {
            self.waiting.entry(activity.clone()).or_default().tasks += source.weight * *pending as f64;
        }
        let weight = source.weight * running.len() as f64 / read.len().max(1) as f64;
        let mut map_runs = Vec::new();
        for waits in read {
            for (activity, since) in waits.tasks {
                let count = self.waiting.entry(activity).or_default();
                count.tasks += weight;
                count.since = Some(count.since.map_or(since, |oldest| oldest.min(since)));
            }
            self.is_estimate |= !waits.later_tasks.is_empty();
            for (activity, tasks) in waits.later_tasks {
                self.waiting.entry(activity).or_default().tasks += weight * tasks as f64;
            }
            let source = |map_run| Source { machine: source.machine.clone(), map_run: Some(map_run), weight };
            map_runs.extend(waits.map_runs.into_iter().map(source));
        }
        map_runs
    }
}

/// At most this many, evenly spaced. The last is among them, which of executions is the oldest.
fn evenly<T>(items: &[T], most: usize) -> impl Iterator<Item = &T> {
    let count = most.min(items.len());
    (0..count).map(move |place| &items[items.len() - 1 - place * items.len() / count])
}

async fn in_time<T>(action: &'static str, end: Instant, read: impl Future<Output = Read<T>>) -> Read<T> {
    let too_late = || Err((action, ServiceError::no_reply("no reply within the time that `status` allows")));
    if Instant::now() >= end {
        return too_late();
    }
    timeout_at(end, read).await.unwrap_or_else(|_| too_late())
}
