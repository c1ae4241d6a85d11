//! The count of a lease's wake-ups. This is stored data.
//!
//! A wake-up that finds the lease held leaves at once, and counts on the holder to listen. The holder may be just about
//! to leave too. So a wake-up adds to the count and then reads the lease, while a holder frees the lease and then reads
//! the count. One of the two always sees what the other did.
//!
//! The count has an item of its own because every execution's start writes it. DynamoDB bills and throttles a write by
//! the size of the whole item, and a lease's can be large.

use serde::{Deserialize, Serialize};

use super::Table;
use super::stored::{self, Stored};
use crate::service::ServiceError;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Count {
    wake_ups: u64,
}

impl Stored for Count {
    const REPAIR: &str = "delete it";
}

fn id(lease: &str) -> String {
    format!("wake:{lease}")
}

pub(super) async fn add_one(table: &dyn Table, lease: &str) -> Result<(), ServiceError> {
    table.count_wake_up(&id(lease)).await.map(drop)
}

pub(crate) async fn read(table: &dyn Table, lease: &str) -> Result<u64, ServiceError> {
    Ok(stored::read::<Count>(table.get(&id(lease)).await?)?.wake_ups)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_count_opens() {
        let sample = serde_json::from_str(include_str!("../../tests/stored/wake-1.json")).unwrap();
        assert_eq!(stored::read::<Count>(sample).unwrap().wake_ups, 41);
    }
}
