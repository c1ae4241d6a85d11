//! Reads the workers' tables and the executions' histories, and notes what could not be read.

use super::flow;
use super::in_force;
use super::queue::{NamedLimit, Queue};
use super::report::{LimitStatus, Report, Status};
use crate::cli::error::{CliResult, failed};
use crate::cli::fleet::{Fleet, Target};
use crate::cli::progress::Progress;
use crate::cli::search::Search;
use crate::cli::source::Source;
use crate::config::ActivitySpec;
use crate::lease::{Clock, Item};
use crate::model::Arn;
use crate::service::aws::Aws;
use crate::service::backlog::Backlog;

struct Reader<'a, 'b> {
    search: &'b Search,
    source: &'b Source,
    clock: Clock,
    report: Report<'a>,
}

pub(super) async fn read<'a>(fleets: &'a [Fleet], search: &Search, source: &Source, clock: Clock) -> Report<'a> {
    let _progress = Progress::waiting("Counting the tasks that wait");
    // The search of the account is optional, so its failures don't make the report incomplete.
    let report = Report { unread: search.unread.clone(), ..Report::default() };
    let mut reader = Reader { search, source, clock, report };
    let mut queues = Vec::new();
    for fleet in fleets {
        queues.extend(reader.read_fleet(fleet).await);
    }
    // Each worker of a stack may have an activity that it calls "main".
    let names = Vec::from_iter(queues.iter().map(|queue| queue.name));
    for queue in queues.iter_mut().filter(|queue| names.iter().filter(|name| **name == queue.name).count() > 1) {
        queue.name = queue.spec.arn.name();
    }

    let machines = search.with_watched(fleets);
    let counted_at = clock.now();
    let longest_window = queues.iter().map(flow::window).max().unwrap_or_default();
    let backlog = reader.read_backlog(fleets, &machines, counted_at.saturating_sub(longest_window)).await;
    for mut queue in queues {
        queue.has_machines = !machines.is_empty();
        reader.report.activities.push(Status::new(queue, backlog.as_ref(), counted_at));
    }
    reader.report
}

impl<'a> Reader<'a, '_> {
    async fn read_fleet(&mut self, fleet: &'a Fleet) -> Vec<Queue<'a>> {
        let config = &fleet.config;
        let mut named_limits = Vec::new();
        for spec in &config.limits {
            let item = self.read_item(fleet, Target::Limit(spec)).await.unwrap_or_default();
            self.report.limits.push(LimitStatus::new(spec, &item, self.clock.now()));
            named_limits.push(NamedLimit { spec, item });
        }
        let stored = match config.table.is_some() && !config.watched.is_empty() {
            true => self.note("what the worker has stored about its watched state machines", fleet.machines().await),
            false => None,
        };
        let mut queues = Vec::new();
        for spec in &config.activities {
            let item = self.read_item(fleet, Target::Activity(spec)).await;
            let jobs = match spec.has_jobs() {
                true => self.note(&format!("the jobs of {}", spec.name), fleet.open_jobs(spec).await),
                false => None,
            };
            let now = self.clock.now();
            let mut queue = Queue {
                name: &spec.name,
                spec,
                fleet,
                has_item: item.is_some(),
                item: item.unwrap_or_default(),
                named_limit: named_limits.iter().find(|limit| limit.spec.covers(spec)).cloned(),
                jobs,
                in_force: in_force::find(spec, config, stored.as_ref(), now),
                unwatched: self.unwatched(fleet, spec),
                has_machines: false,
                source_option: self.source.as_option(),
                now,
            };
            queue.close_breaker_if_off();
            queues.push(queue);
        }
        queues
    }

    /// If no state machine is watched, every scheduled invocation polls, so none is missed.
    fn unwatched(&self, fleet: &Fleet, spec: &ActivitySpec) -> Vec<Arn> {
        let watched = &fleet.config.watched;
        let users = self.search.users.iter().filter(|user| user.activities.contains(&spec.arn));
        users.map(|user| user.arn.clone()).filter(|arn| !watched.is_empty() && !watched.contains(arn)).collect()
    }

    async fn read_item(&mut self, fleet: &Fleet, target: Target<'_>) -> Option<Item> {
        fleet.config.table.as_ref()?;
        self.note(&format!("the lease of {}", target.name()), fleet.item(target).await)
    }

    async fn read_backlog(&mut self, fleets: &[Fleet], machines: &[Arn], since: u64) -> Option<Backlog> {
        let mut backlog = Aws::new(fleets[0].sdk.clone()).backlog(machines, since).await;
        for (machine, error) in std::mem::take(&mut backlog.unread) {
            self.report.unread.push(format!("what waits in {}: {}", machine.name(), failed(error)));
            self.report.is_incomplete |= fleets.iter().any(|fleet| fleet.config.watched.contains(&machine));
        }
        self.report.rest = backlog.rest;
        backlog.is_known.then_some(backlog)
    }

    fn note<T>(&mut self, what: &str, result: CliResult<T>) -> Option<T> {
        if let Err(error) = &result {
            self.report.unread.push(format!("{what}: {error}"));
            self.report.is_incomplete = true;
        }
        result.ok()
    }
}
