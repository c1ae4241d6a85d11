//! One activity's open jobs in the table, and what one invocation knows of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::calls::{CallFailed, Calls};
use super::items::{Index, Job};
use crate::config::ActivitySpec;
use crate::lease::{Clock, Millis, Table, stored};
use crate::model::Changes;
use crate::service::Call;

pub(super) const GET: &str = "dynamodb:GetItem";
pub(super) const UPDATE: &str = "dynamodb:UpdateItem";
const DELETE: &str = "dynamodb:DeleteItem";
const AFTER_A_REFUSAL: Duration = Duration::from_millis(500);

pub(crate) struct OpenJobs {
    pub(crate) spec: Arc<ActivitySpec>,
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
    /// The jobs whose tasks are still in hand here, by name.
    in_hand: BTreeMap<String, Slot>,
    /// The concurrency in force.
    limit: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Wanted,
    Settled,
}

/// While it lives, a job counts as its task in hand, and not a second time.
pub(super) struct InHand {
    jobs: Arc<OpenJobs>,
    name: String,
}

impl OpenJobs {
    pub(super) fn new(spec: Arc<ActivitySpec>, table: Arc<dyn Table>, clock: Clock, changes: Changes) -> Arc<Self> {
        let known = Known { index: Index::default(), in_hand: BTreeMap::new(), limit: spec.concurrency };
        let index_id = Index::id(&spec.arn);
        Arc::new(Self { spec, table, clock, index_id, changes, known: Mutex::new(known), writing: Default::default() })
    }

    /// As last seen, without those whose tasks are in hand.
    pub(crate) fn count(&self) -> usize {
        let known = self.known.lock();
        let in_hand = known.in_hand.keys().filter(|name| known.index.jobs.contains_key(*name)).count();
        known.index.jobs.len() - in_hand
    }

    pub(crate) fn follow_limit(&self, concurrency: usize) {
        self.known.lock().limit = concurrency;
    }

    /// Reads the index, in one attempt with no timeout.
    pub(crate) fn refresh(&self) -> Call<'_, ()> {
        Box::pin(async move {
            self.remember(stored::read(self.table.get(&self.index_id).await?)?);
            Ok(())
        })
    }

    fn remember(&self, index: Index) {
        let mut known = self.known.lock();
        // Replies can pass each other. An index with no revision has been deleted.
        if index.revision > known.index.revision || index.revision == 0 {
            let has_changed = index.jobs.len() != known.index.jobs.len();
            known.index = index;
            if has_changed {
                self.changes.announce();
            }
        }
    }

    pub(super) async fn read_index(&self, calls: Calls) -> Result<Index, CallFailed> {
        calls.retry(GET, || self.refresh()).await?;
        Ok(self.known.lock().index.clone())
    }

    /// Changes the index, and returns what `change` returned for the version that stands. A write whose reply is
    /// lost makes `change` meet its own result. `is_done` spares the calls if an earlier write has done the work.
    pub(super) async fn edit_index<T>(
        &self,
        calls: Calls,
        is_done: impl FnOnce(&Index) -> Option<T>,
        change: impl Fn(&mut Index) -> T,
    ) -> Result<T, CallFailed> {
        let _writing = self.writing.lock().await;
        let mut index = self.known.lock().index.clone();
        if let Some(result) = is_done(&index) {
            return Ok(result);
        }
        // A write proves by its condition that the index was current. Without a write, only a read does.
        let mut is_current = false;
        loop {
            let mut wanted = index.clone();
            let result = change(&mut wanted);
            if wanted == index && is_current {
                return Ok(result);
            }
            if wanted != index {
                let write =
                    || self.table.update(&self.index_id, index.revision, stored::after(index.revision, &wanted));
                if calls.retry(UPDATE, write).await?.is_some() {
                    self.remember(Index { revision: index.revision + 1, ..wanted });
                    return Ok(result);
                }
            }
            index = self.read_index(calls).await?;
            is_current = true;
        }
    }

    pub(super) fn take_in_hand(self: &Arc<Self>, name: &str) -> InHand {
        self.known.lock().in_hand.insert(name.to_owned(), Slot::Wanted);
        InHand { jobs: self.clone(), name: name.to_owned() }
    }

    /// Steps 1 and 2. Says when the job got its slot, unless every slot is taken.
    pub(super) async fn open(&self, calls: Calls, name: &str, job: &Job) -> Result<Option<Millis>, CallFailed> {
        let since = |index: &Index| index.jobs.get(name).copied();
        let add = |index: &mut Index| {
            self.add_wanted(index);
            since(index)
        };
        let added = self.edit_index(calls, |index| since(index).map(Some), add).await;
        self.known.lock().in_hand.entry(name.to_owned()).and_modify(|slot| *slot = Slot::Settled);
        let Some(since) = added? else { return Ok(None) };
        self.store(calls, name, job).await?;
        Ok(Some(since))
    }

    /// A write with no clear reply is not repeated, or it could arrive after the item's deletion and leave a token behind.
    async fn store(&self, calls: Calls, name: &str, job: &Job) -> Result<(), CallFailed> {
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
        for (name, slot) in &known.in_hand {
            if *slot == Slot::Wanted && index.jobs.len() < known.limit {
                index.jobs.entry(name.clone()).or_insert(self.clock.now());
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

    /// Steps 5 and 6.
    pub(super) async fn close(&self, calls: Calls, name: &str) -> Result<(), CallFailed> {
        let id = Job::id(name);
        calls.retry(DELETE, || self.table.delete(&id)).await?;
        let remove = |index: &mut Index| {
            index.jobs.remove(name);
        };
        self.edit_index(calls, |_| None, remove).await
    }
}

impl Drop for InHand {
    fn drop(&mut self) {
        self.jobs.known.lock().in_hand.remove(&self.name);
    }
}
