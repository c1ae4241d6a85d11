//! One activity's open jobs in the table, and what one invocation knows of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::items::{Index, Job, call_seq};
use crate::admission::{Core, JobsByGroup, QueueId};
use crate::config::{ActivitySpec, LivePolicy};
use crate::lease::stored::{self, GET, UPDATE};
use crate::lease::{Clock, Digest, Millis, Now, Table};
use crate::model::Changes;
use crate::service::{Call, CallFailed, Calls};

const DELETE: &str = "dynamodb:DeleteItem";
const AFTER_A_REFUSAL: Duration = Duration::from_millis(500);

pub(crate) struct OpenJobs {
    pub(crate) spec: Arc<ActivitySpec>,
    pub(super) policy: LivePolicy,
    pub(super) table: Arc<dyn Table>,
    pub(super) clock: Clock,
    index_id: String,
    changes: Changes,
    known: Mutex<Known>,
    /// Held for each change of the index, so that this invocation's writes don't fail each other's conditions.
    writing: tokio::sync::Mutex<()>,
}

struct Known {
    /// The latest revision that has been seen.
    index: Index,
    /// The jobs whose tasks this worker still holds, by name.
    held: BTreeMap<String, Slot>,
    /// The concurrency in force.
    limit: usize,
    /// Counts the changes of the index, and whether the limiter has yet to be given one.
    versions: u64,
    has_news: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Slot {
    /// For a job of this group.
    Wanted(Option<Digest>),
    Settled,
}

/// While it lives, a job counts as its task, and not a second time.
pub(super) struct HeldJob {
    jobs: Arc<OpenJobs>,
    name: String,
}

impl Known {
    fn jobs(&self, is_wanted: impl Fn(&str) -> bool) -> JobsByGroup {
        let wanted = self.index.jobs.iter().filter(|(name, _)| is_wanted(name));
        wanted.map(|(name, since)| (call_seq(name, *since), self.index.groups.get(name).copied())).collect()
    }
}

impl OpenJobs {
    pub(super) fn new(
        spec: Arc<ActivitySpec>,
        policy: LivePolicy,
        table: Arc<dyn Table>,
        clock: Clock,
        changes: Changes,
    ) -> Arc<Self> {
        let known = Known {
            index: Index::default(),
            held: BTreeMap::new(),
            limit: spec.concurrency,
            versions: 0,
            has_news: true,
        };
        let index_id = Index::id(&spec.arn);
        Arc::new(Self {
            spec,
            policy,
            table,
            clock,
            index_id,
            changes,
            known: Mutex::new(known),
            writing: Default::default(),
        })
    }

    /// Gives the core the jobs whose tasks this worker no longer holds, and takes the activity's concurrency from it.
    pub(crate) fn exchange_with(&self, core: &mut Core, queue: QueueId, now: Now) {
        let known = &mut *self.known.lock();
        known.limit = core.concurrency(queue).unwrap_or(usize::MAX);
        if std::mem::take(&mut known.has_news) {
            core.set_open_jobs(queue, &known.jobs(|name| !known.held.contains_key(name)), now);
        }
    }

    /// All jobs, as last seen.
    pub(super) fn all(&self) -> JobsByGroup {
        self.known.lock().jobs(|_| true)
    }

    /// Reads the index, in one attempt with no timeout.
    pub(crate) fn refresh(&self) -> Call<'_, ()> {
        Box::pin(async move {
            let asked_at = self.known.lock().versions;
            self.remember(stored::read(self.table.get(&self.index_id).await?)?, asked_at);
            Ok(())
        })
    }

    fn remember(&self, index: Index, asked_at: u64) {
        let mut known = self.known.lock();
        // Replies can pass each other. If none has, this one is right even if the item was made anew.
        if index != known.index && (index.revision > known.index.revision || asked_at == known.versions) {
            known.index = index;
            known.versions += 1;
            known.has_news = true;
            self.changes.announce();
        }
    }

    pub(super) async fn read_index(&self, calls: Calls) -> Result<Index, CallFailed> {
        calls.retry(GET, || self.refresh()).await?;
        Ok(self.known.lock().index.clone())
    }

    /// Changes the index. `is_done` spares the calls if an earlier write has done the work.
    async fn edit_index(
        &self,
        calls: Calls,
        is_done: impl FnOnce(&Index) -> bool,
        change: impl FnMut(&mut Index),
    ) -> Result<Index, CallFailed> {
        let _writing = self.writing.lock().await;
        let (index, asked_at) = {
            let known = self.known.lock();
            (known.index.clone(), known.versions)
        };
        if is_done(&index) {
            return Ok(index);
        }
        let (index, ()) = stored::edit(&*self.table, &self.index_id, calls, Some(index), change).await?;
        self.remember(index.clone(), asked_at);
        Ok(index)
    }

    pub(super) fn hold(self: &Arc<Self>, name: &str, group: Option<Digest>) -> HeldJob {
        self.known.lock().held.insert(name.to_owned(), Slot::Wanted(group));
        HeldJob { jobs: self.clone(), name: name.to_owned() }
    }

    /// Step 1. Says when the job got its slot, unless every slot is taken.
    pub(super) async fn take_slot(&self, calls: Calls, name: &str) -> Result<Option<Millis>, CallFailed> {
        let added = self.edit_index(calls, |index| index.jobs.contains_key(name), |index| self.add_wanted(index)).await;
        self.known.lock().held.entry(name.to_owned()).and_modify(|slot| *slot = Slot::Settled);
        Ok(added?.jobs.get(name).copied())
    }

    /// Step 2. A write with no clear reply is not repeated, or it could arrive after the item's deletion and leave a
    /// token behind.
    pub(super) async fn store(&self, calls: Calls, name: &str, job: &Job) -> Result<(), CallFailed> {
        let id = Job::id(name);
        loop {
            // If the condition fails, a layer has called the handler again, and the same item is there.
            match calls.once(UPDATE, self.table.update(&id, 0, stored::after(0, job))).await {
                Ok(_) => return Ok(()),
                Err(failed) if failed.error.may_have_landed() => {
                    return self.read_job(calls, name).await?.map(drop).ok_or(failed);
                }
                Err(failed) if failed.error.is_transient() => tokio::time::sleep(AFTER_A_REFUSAL).await,
                Err(failed) => return Err(failed),
            }
        }
    }

    /// Tasks that arrive together share one write, which is billed by the index's size.
    fn add_wanted(&self, index: &mut Index) {
        let known = self.known.lock();
        for (name, slot) in &known.held {
            if let Slot::Wanted(group) = *slot
                && index.jobs.len() < known.limit
            {
                index.jobs.entry(name.clone()).or_insert(self.clock.now());
                index.groups.extend(group.map(|group| (name.clone(), group)));
            }
        }
    }

    pub(super) async fn read_job(&self, calls: Calls, name: &str) -> Result<Option<Job>, CallFailed> {
        let id = Job::id(name);
        let attributes = calls.retry(GET, || self.table.get(&id)).await?;
        if attributes.is_empty() {
            return Ok(None);
        }
        stored::read(attributes).map(Some).map_err(|error| CallFailed { action: GET, error })
    }

    /// Step 5.
    pub(super) async fn delete(&self, calls: Calls, name: &str) -> Result<(), CallFailed> {
        let id = Job::id(name);
        calls.retry(DELETE, || self.table.delete(&id)).await
    }

    /// Step 6, for all these jobs in one write.
    pub(super) async fn free_slots(&self, calls: Calls, names: &[&str]) -> Result<(), CallFailed> {
        let remove = |index: &mut Index| {
            names.iter().for_each(|name| _ = index.jobs.remove(*name));
            index.groups.retain(|name, _| index.jobs.contains_key(name));
        };
        self.edit_index(calls, |_| names.is_empty(), remove).await.map(drop)
    }
}

impl Drop for HeldJob {
    fn drop(&mut self) {
        let mut known = self.jobs.known.lock();
        known.held.remove(&self.name);
        known.has_news = true;
    }
}
