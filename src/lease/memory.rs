//! The table of a worker that has no DynamoDB table. It lasts as long as the process.
//!
//! It keeps the same state under the same ids. It has no leases, because no other process could see them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::state::BackPressure;

/// Cheap to clone.
#[derive(Clone, Default)]
pub(crate) struct MemoryTable(Arc<Mutex<BTreeMap<String, Arc<BackPressure>>>>);

impl MemoryTable {
    /// Lends out an item, so that reading and replacing it are one step. An item that has not been changed is still
    /// the same `Arc`, which is how a drain sees cheaply that there is nothing new.
    pub(crate) fn with_item<T>(&self, id: &str, action: impl FnOnce(&mut Arc<BackPressure>) -> T) -> T {
        let mut items = self.0.lock();
        match items.get_mut(id) {
            Some(item) => action(item),
            None => action(items.entry(id.to_owned()).or_default()),
        }
    }
}
