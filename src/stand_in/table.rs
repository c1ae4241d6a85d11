//! The DynamoDB table in the stand-in. One table answers to every name.

use std::collections::BTreeMap;

use serde_json::json;

use super::StandIn;
use crate::lease::{Attributes, Table};
use crate::service::Call;

#[derive(Default)]
pub(crate) struct Items(pub(crate) BTreeMap<String, Attributes>);

impl Items {
    pub(crate) fn get(&self, id: &str) -> Attributes {
        self.0.get(id).cloned().unwrap_or_default()
    }

    pub(crate) fn update(&mut self, id: &str, revision: u64, set: Attributes) -> Option<Attributes> {
        (self.number(id, "revision") == revision).then(|| self.set(id, set))
    }

    pub(super) fn add_one(&mut self, id: &str, name: &str) -> Attributes {
        self.set(id, Attributes::from_iter([(name.to_owned(), json!(self.number(id, name) + 1))]))
    }

    fn number(&self, id: &str, name: &str) -> u64 {
        self.0.get(id).and_then(|item| item.get(name)?.as_u64()).unwrap_or(0)
    }

    fn set(&mut self, id: &str, attributes: Attributes) -> Attributes {
        let item = self.0.entry(id.to_owned()).or_insert_with(|| Attributes::from_iter([("id".to_owned(), json!(id))]));
        item.extend(attributes);
        item.clone()
    }
}

impl Table for StandIn {
    fn get<'a>(&'a self, id: &'a str) -> Call<'a, Attributes> {
        Box::pin(async move { Ok(self.with(|model, _| model.table.get(id))) })
    }

    fn update<'a>(&'a self, id: &'a str, revision: u64, set: Attributes) -> Call<'a, Option<Attributes>> {
        Box::pin(async move { Ok(self.with(|model, _| model.table.update(id, revision, set))) })
    }

    fn count_wake_up<'a>(&'a self, id: &'a str) -> Call<'a, Attributes> {
        Box::pin(async move { Ok(self.with(|model, _| model.table.add_one(id, "wake_ups"))) })
    }

    fn delete<'a>(&'a self, id: &'a str) -> Call<'a, ()> {
        Box::pin(async move {
            self.with(|model, _| model.table.0.remove(id));
            Ok(())
        })
    }
}
