//! The count of a lease's wake-ups. This is stored data.
//!
//! A wake-up that finds the lease held leaves at once, and counts on the holder to listen. The holder may be just about
//! to leave too. So a wake-up adds to the count and then reads the lease, while a holder frees the lease and then reads
//! the count. One of the two always sees what the other did.
//!
//! The count has an item of its own because every execution's start writes it. DynamoDB bills and throttles a write by
//! the size of the whole item, and a lease's can be large.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::stored::{self, Stored, Table};
use crate::model::{Lifetime, REPLY_MARGIN, before};
use crate::service::{Calls, ServiceError};

/// The first try gets half of it.
const TIME_TO_READ: Duration = Duration::from_secs(6);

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

/// A failure would throw away the lease that the holder has just read, so this call has tries of its own.
pub(crate) async fn read(table: &dyn Table, lease: &str, lifetime: Lifetime) -> Result<u64, ServiceError> {
    let end = Instant::now() + TIME_TO_READ;
    let end = lifetime.deadline().map_or(end, |deadline| end.min(before(deadline, REPLY_MARGIN)));
    let count = stored::get::<Count>(table, &id(lease), Calls { lifetime, end }).await;
    Ok(count.map_err(|failed| failed.error)?.wake_ups)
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
