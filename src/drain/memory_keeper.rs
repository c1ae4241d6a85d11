//! Keeps one scope's state in the process, for a worker that has no DynamoDB table.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::lease_keeper::Subject;
use crate::admission::Core;
use crate::lease::{BackPressure, MemoryTable, Now};

/// What is not urgent is stored this often. A copy of a thousand groups is too much work for every task.
const STORE_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct MemoryKeeper {
    pub(super) subject: Subject,
    table: MemoryTable,
    /// The item as last seen. Drains that overlap in one process share it.
    stored: Arc<BackPressure>,
    next_store: Instant,
}

impl MemoryKeeper {
    pub(super) fn new(subject: Subject, table: MemoryTable, now: Instant) -> Self {
        Self { subject, table, stored: Arc::default(), next_store: now }
    }

    /// Takes what others have changed, and stores this drain's own changes if that is due.
    pub(super) fn sync(&mut self, core: &mut Core, is_last_time: bool, now: Now) {
        let scope = self.subject.scope;
        self.table.with_item(&self.subject.id, |item| {
            if !Arc::ptr_eq(item, &self.stored) {
                core.merge(scope, &self.stored, item, now);
            }
            if is_last_time || now.instant >= self.next_store || core.has_urgent_state(scope, item) {
                *item = Arc::new(core.to_stored(scope, now));
                self.next_store = now.instant + STORE_INTERVAL;
            }
            self.stored = item.clone();
        });
    }
}
