//! The DynamoDB table in the stand-in. One table answers to every name.

use super::StandIn;
use crate::lease::{Attributes, Table};
use crate::service::Call;

impl Table for StandIn {
    fn get<'a>(&'a self, id: &'a str) -> Call<'a, Attributes> {
        Box::pin(async move { Ok(self.with(|model, now| model.table.read(now, id))?) })
    }

    fn update<'a>(&'a self, id: &'a str, revision: u64, set: Attributes) -> Call<'a, Option<Attributes>> {
        Box::pin(async move { Ok(self.with(|model, now| model.table.update(now, id, revision, set))?) })
    }

    fn count_wake_up<'a>(&'a self, id: &'a str) -> Call<'a, Attributes> {
        Box::pin(async move { Ok(self.with(|model, now| model.table.add_one(now, id, "wake_ups"))?) })
    }

    fn delete<'a>(&'a self, id: &'a str) -> Call<'a, ()> {
        Box::pin(async move { Ok(self.with(|model, now| model.table.delete(now, id))?) })
    }
}
