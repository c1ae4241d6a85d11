//! The tasks that wait, and those that have come and gone lately. AWS has no call for that, so it is read from the
//! histories of executions: from all of them if they are few, and otherwise from a sample.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use aws_sdk_sfn::types::{ExecutionListItem, ExecutionStatus};
use futures_util::future::join;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, timeout_at};

use super::aws::Aws;
use super::histories::{PAGE, latest_change};
use super::sample::{self, Stratum};
use super::task_history::{self, History, Stage, TaskRecord};
use super::{Read, ServiceError};
use crate::model::Arn;

/// Where quotas are smallest, an account may make 100 ListExecutions calls at once, and 400 for histories. Each
/// listing gets one page in any case.
const MOST_PAGES_OF_RUNNING: usize = 55;
const MOST_PAGES_OF_ENDED: usize = 15;
const OF_MACHINES: Round =
    Round { running: 200, ended: 40, listed_by: Duration::from_secs(8), read_by: Duration::from_secs(11) };
const OF_MAP_RUNS: Round =
    Round { running: 100, ended: 10, listed_by: Duration::from_secs(12), read_by: Duration::from_secs(13) };
const MOST_MAP_RUNS: usize = 10;
const LISTS_AT_ONCE: usize = 8;
const HISTORIES_AT_ONCE: usize = 20;
/// For a count that is repeated: half of what those quotas refill, which is 2 and 20 a second, and 1 for a Map's run.
const TIME_PER_PAGE: Duration = Duration::from_secs(1);
const TIME_PER_HISTORY: Duration = Duration::from_millis(100);
const TIME_PER_MAP_RUN: Duration = Duration::from_secs(2);

/// What one round of reading may take. Its times count from the start of the first.
struct Round {
    /// The histories to read of running executions, and of those that have just ended.
    running: usize,
    ended: usize,
    listed_by: Duration,
    read_by: Duration,
}

#[derive(Default)]
pub(crate) struct Backlog {
    pub(crate) tasks: Vec<SampledTask>,
    /// Only a sample of the running executions was read.
    pub(crate) is_estimate: bool,
    /// Some running executions or their events went unread, so more tasks may wait.
    pub(crate) is_partial: bool,
    /// Some executions that have just ended went unread, so more tasks may have come and gone.
    pub(crate) lacks_ended: bool,
    /// Whether anything could be read.
    pub(crate) is_known: bool,
    /// For each machine that met one, an error with its action.
    pub(crate) unread: BTreeMap<Arn, (&'static str, ServiceError)>,
    /// Until the quotas allow the next count.
    pub(crate) rest: Duration,
}

pub(crate) struct SampledTask {
    pub(crate) record: TaskRecord,
    pub(crate) execution: Arc<str>,
    /// When the execution was started or redriven, in milliseconds since 1970. It is 0 for one that has ended.
    pub(crate) execution_started: u64,
    /// How many executions its own stands for.
    pub(crate) weight: f64,
}

/// Executions that are listed together: a machine's, or the children of one run of its distributed Map.
#[derive(Clone)]
struct Source {
    machine: Arn,
    map_run: Option<OpenMapRun>,
    /// How many such sources it stands for.
    weight: f64,
}

#[derive(Clone)]
struct OpenMapRun {
    arn: String,
    parent: Arc<str>,
    started: u64,
}

/// Both lists are newest first.
struct Listed {
    source: Source,
    running: Vec<ExecutionListItem>,
    ended: Vec<ExecutionListItem>,
    /// The children that a distributed Map has yet to start.
    pending: usize,
    has_all_running: bool,
    has_all_ended: bool,
}

/// What the histories of one source show about its next executions.
#[derive(Default)]
struct Seen {
    ended: usize,
    /// By activity. One that only running executions have used has 0.
    tasks_of_ended: BTreeMap<String, usize>,
}

impl Seen {
    fn add(&mut self, history: &History, has_ended: bool) {
        self.ended += usize::from(has_ended);
        for task in &history.tasks {
            *self.tasks_of_ended.entry(task.activity.clone()).or_default() += usize::from(has_ended);
        }
    }
}

struct Census<'a> {
    service: &'a Aws,
    began: Instant,
    /// Arrivals and departures are wanted from this time on, in milliseconds since 1970.
    since: u64,
    pages_of_running: Cell<usize>,
    pages_of_ended: Cell<usize>,
    histories: Cell<usize>,
}

impl Aws {
    /// It includes the tasks that have ended since this time, in milliseconds since 1970.
    pub(crate) async fn backlog(&self, machines: &[Arn], since: u64) -> Backlog {
        let [pages_of_running, pages_of_ended, histories] = Default::default();
        let census =
            Census { service: self, began: Instant::now(), since, pages_of_running, pages_of_ended, histories };
        let mut backlog = Backlog::default();
        let sources = machines.iter().map(|machine| Source { machine: machine.clone(), map_run: None, weight: 1.0 });
        let open_runs = census.count(sources.collect(), &OF_MACHINES, &mut backlog).await;

        let mut map_runs = Vec::from_iter(sample::evenly(&open_runs, MOST_MAP_RUNS).cloned());
        let weight = |sources: &[Source]| sources.iter().map(|source| source.weight).sum::<f64>();
        let scale = weight(&open_runs) / weight(&map_runs);
        map_runs.iter_mut().for_each(|source| source.weight *= scale);
        backlog.is_estimate |= map_runs.len() < open_runs.len();
        backlog.rest = TIME_PER_MAP_RUN * map_runs.len() as u32;
        let nested_runs = census.count(map_runs, &OF_MAP_RUNS, &mut backlog).await;
        backlog.is_partial |= !nested_runs.is_empty();

        let pages = (census.pages_of_running.get() + census.pages_of_ended.get()) as u32;
        backlog.rest = backlog.rest.max(TIME_PER_PAGE * pages).max(TIME_PER_HISTORY * census.histories.get() as u32);
        backlog
    }
}

impl Census<'_> {
    /// Adds the tasks of these sources, and returns the runs of distributed Maps that they wait for.
    async fn count(&self, sources: Vec<Source>, round: &Round, backlog: &mut Backlog) -> Vec<Source> {
        let listing = stream::iter(&sources).map(|source| self.list(source, self.began + round.listed_by));
        let mut lists = Vec::new();
        for (source, listed) in sources.iter().zip(listing.buffered(LISTS_AT_ONCE).collect::<Vec<_>>().await) {
            backlog.is_partial |= !listed.as_ref().is_ok_and(|listed| listed.has_all_running);
            backlog.lacks_ended |= !listed.as_ref().is_ok_and(|listed| listed.has_all_ended);
            backlog.is_known |= listed.as_ref().is_ok_and(|listed| listed.running.is_empty());
            lists.extend(backlog.unless_unread(source, listed));
        }

        // Each source gets its share of the histories, and with few executions a long history gets further pages.
        let running: usize = lists.iter().map(|listed| listed.running.len()).sum();
        let ended: usize = lists.iter().map(|listed| listed.ended.len()).sum();
        let pages_each = (round.running / running.max(1)).max(1);
        let mut strata = Vec::new();
        for (position, listed) in lists.iter().enumerate() {
            let of_running = sample::share(round.running, listed.running.len(), running);
            let of_ended = sample::share(round.ended, listed.ended.len(), ended);
            let own = sample::of_running(&listed.running, of_running, self.since);
            strata.extend(own.into_iter().chain([Stratum::of(&listed.ended, of_ended)]).map(|it| (position, it)));
        }
        let chosen = strata.iter().enumerate().flat_map(|(index, (position, stratum))| {
            stratum.chosen.iter().map(move |execution| (index, *position, *execution))
        });
        let reading = stream::iter(chosen).map(async |(index, position, execution)| {
            let pages = if is_running(execution) { pages_each } else { 1 };
            let read = self.history(lists[position].source.machine.region(), &execution.execution_arn, pages);
            (index, execution, in_time("states:GetExecutionHistory", self.began + round.read_by, read).await)
        });
        let mut read = Vec::from_iter(strata.iter().map(|_| Vec::new()));
        for (index, execution, history) in reading.buffer_unordered(HISTORIES_AT_ONCE).collect::<Vec<_>>().await {
            backlog.is_partial |= is_running(execution) && !matches!(history, Ok((_, true)));
            backlog.lacks_ended |= history.is_err();
            let history = backlog.unless_unread(&lists[strata[index].0].source, history);
            read[index].extend(history.map(|(history, _)| (execution, history)));
        }

        let mut map_runs = Vec::new();
        let mut seen = Vec::from_iter(lists.iter().map(|_| Seen::default()));
        for ((position, stratum), histories) in strata.iter().zip(read) {
            histories.iter().for_each(|(execution, history)| seen[*position].add(history, !is_running(execution)));
            map_runs.extend(backlog.add(&lists[*position].source, stratum.size, histories));
        }
        lists.iter().zip(seen).for_each(|(listed, seen)| backlog.add_pending(listed, &seen));
        map_runs
    }

    async fn list(&self, source: &Source, end: Instant) -> Read<Listed> {
        let mut pending = 0;
        if let Some(run) = &source.map_run {
            let describe = self.service.pending_in(source.machine.region(), &run.arn);
            pending = in_time("states:DescribeMapRun", end, describe).await?;
        }
        let running = self.pages(source, Some(ExecutionStatus::Running), end);
        let (running, recent) = join(running, self.pages(source, None, end)).await;
        let ((running, has_all_running), (mut ended, has_all_ended)) = (running?, recent.unwrap_or_default());
        // An execution that ended between the two listings is in both.
        let listed_as_running = BTreeSet::from_iter(running.iter().map(|it| &it.execution_arn));
        ended.retain(|it| !is_running(it) && !listed_as_running.contains(&it.execution_arn));
        Ok(Listed { source: source.clone(), running, ended, pending, has_all_running, has_all_ended })
    }

    /// Those that have this status, or else those that have started or ended lately. Also says whether that is all.
    async fn pages(
        &self,
        source: &Source,
        status: Option<ExecutionStatus>,
        end: Instant,
    ) -> Read<(Vec<ExecutionListItem>, bool)> {
        let (pages, most_pages, since) = match status {
            Some(_) => (&self.pages_of_running, MOST_PAGES_OF_RUNNING, 0),
            None => (&self.pages_of_ended, MOST_PAGES_OF_ENDED, self.since),
        };
        let map_run = source.map_run.as_ref().map(|run| run.arn.as_str());
        let (mut found, mut next) = (Vec::new(), None);
        loop {
            pages.update(|pages| pages + 1);
            let page = self.service.executions(&source.machine, map_run, status.clone(), next);
            let page = match in_time("states:ListExecutions", end, page).await {
                Err(_) if !found.is_empty() => return Ok((found, false)),
                page => page?,
            };
            let is_whole = page.next.is_none() || page.items.last().is_some_and(|last| latest_change(last) < since);
            found.extend(page.items.into_iter().filter(|item| latest_change(item) >= since));
            if is_whole || pages.get() >= most_pages {
                return Ok((found, is_whole));
            }
            next = page.next;
        }
    }

    /// With whether these pages held all of it.
    async fn history(&self, region: &str, execution: &str, most_pages: usize) -> Read<(History, bool)> {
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
        Ok((task_history::read(&events), next.is_none()))
    }
}

impl Backlog {
    fn unless_unread<T>(&mut self, source: &Source, read: Read<T>) -> Option<T> {
        let error = match read {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        self.unread.entry(source.machine.clone()).or_insert(error);
        None
    }

    /// Lets these histories stand for `size` executions. Returns the runs of distributed Maps that they wait for.
    fn add(&mut self, source: &Source, size: usize, histories: Vec<(&ExecutionListItem, History)>) -> Vec<Source> {
        let (weight, is_sample) = (source.weight * size as f64 / histories.len() as f64, histories.len() < size);
        let mut map_runs = Vec::new();
        for (listed, history) in histories {
            self.is_known |= is_running(listed);
            self.is_estimate |= is_running(listed) && is_sample;
            let execution: Arc<str> = listed.execution_arn.as_str().into();
            let execution_started = if is_running(listed) { latest_change(listed) } else { 0 };
            for mut record in history.tasks {
                record.arrived = source.map_run.as_ref().map_or(record.arrived, |run| run.started);
                self.tasks.push(SampledTask { record, execution: execution.clone(), execution_started, weight });
            }
            for run in history.map_runs {
                let run = OpenMapRun { arn: run.arn, parent: execution.clone(), started: run.started };
                map_runs.push(Source { machine: source.machine.clone(), map_run: Some(run), weight });
            }
        }
        map_runs
    }

    /// We assume that a Map's later children will be like those that were `seen`.
    fn add_pending(&mut self, listed: &Listed, seen: &Seen) {
        let Some(run) = listed.source.map_run.as_ref().filter(|_| listed.pending > 0) else { return };
        let later = |tasks| task_history::tasks_to_come(listed.pending, tasks, seen.ended);
        self.is_partial |= seen.tasks_of_ended.is_empty();
        self.tasks.extend(seen.tasks_of_ended.iter().map(|(activity, tasks)| SampledTask {
            record: TaskRecord::new(activity, later(*tasks), Stage::NotScheduled, run.started),
            execution: run.parent.clone(),
            execution_started: run.started,
            weight: listed.source.weight,
        }));
    }
}

impl SampledTask {
    /// How many tasks it stands for.
    pub(crate) fn tasks(&self) -> f64 {
        self.weight * self.record.count as f64
    }
}

fn is_running(execution: &ExecutionListItem) -> bool {
    execution.status == ExecutionStatus::Running
}

async fn in_time<T>(action: &'static str, end: Instant, read: impl Future<Output = Read<T>>) -> Read<T> {
    let too_late = || Err((action, ServiceError::no_reply("no reply within the time that `status` allows")));
    if Instant::now() >= end {
        return too_late();
    }
    timeout_at(end, read).await.unwrap_or_else(|_| too_late())
}
