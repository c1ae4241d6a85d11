//! The items in the stand-in's table, and the capacity that reading and writing them uses.

use std::collections::BTreeMap;

use serde_json::json;
use tokio::time::Instant;

use super::refusal::Refusal;
use super::table_limits::{self, Capacity};
use crate::lease::Attributes;

pub(crate) struct Items {
    pub(crate) by_id: BTreeMap<String, Attributes>,
    pub(crate) reads: Capacity,
    pub(crate) writes: Capacity,
}

impl Default for Items {
    fn default() -> Self {
        Self { by_id: BTreeMap::new(), reads: Capacity::for_reads(), writes: Capacity::for_writes() }
    }
}

impl Items {
    /// A look from outside, which uses no capacity.
    pub(crate) fn get(&self, id: &str) -> Attributes {
        self.by_id.get(id).cloned().unwrap_or_default()
    }

    pub(super) fn read(&mut self, now: Instant, id: &str) -> Result<Attributes, Refusal> {
        self.reads.take(now, id, self.size(id))?;
        Ok(self.get(id))
    }

    /// Returns nothing if the item has another revision. That uses capacity too.
    pub(crate) fn update(
        &mut self,
        now: Instant,
        id: &str,
        revision: u64,
        set: Attributes,
    ) -> Result<Option<Attributes>, Refusal> {
        if self.number(id, "revision") != revision {
            self.writes.take(now, id, self.size(id))?;
            return Ok(None);
        }
        self.set(now, id, set).map(Some)
    }

    pub(super) fn add_one(&mut self, now: Instant, id: &str, name: &str) -> Result<Attributes, Refusal> {
        self.set(now, id, Attributes::from_iter([(name.to_owned(), json!(self.number(id, name) + 1))]))
    }

    pub(super) fn delete(&mut self, now: Instant, id: &str) -> Result<(), Refusal> {
        self.writes.take(now, id, self.size(id))?;
        self.by_id.remove(id);
        Ok(())
    }

    fn number(&self, id: &str, name: &str) -> u64 {
        self.by_id.get(id).and_then(|item| item.get(name)?.as_u64()).unwrap_or(0)
    }

    fn size(&self, id: &str) -> usize {
        self.by_id.get(id).map_or(0, table_limits::item_size)
    }

    /// However little it sets, it uses capacity for the whole item, as that was before or is after.
    fn set(&mut self, now: Instant, id: &str, attributes: Attributes) -> Result<Attributes, Refusal> {
        let mut item = self.get(id);
        item.insert("id".to_owned(), json!(id));
        item.extend(attributes);
        let size = table_limits::check_item(&item)?;
        self.writes.take(now, id, size.max(self.size(id)))?;
        self.by_id.insert(id.to_owned(), item.clone());
        Ok(item)
    }
}
