//! Who may poll an activity, when invocations and `run` workers share a table.

mod clock;
#[cfg(feature = "dynamodb")]
pub(crate) mod dynamodb;
mod item;
mod rules;

use serde_json::{Map, Value};

use crate::service::Call;
pub(crate) use clock::{Clock, Millis, millis};
pub(crate) use item::{BackPressure, Item, Pause};
pub(crate) use rules::{Applicant, Lease, Needs, News, Request, STANDBY_WINDOW, Term};

/// Whether a worker may poll, as far as the lease goes.
#[derive(Clone, Copy)]
pub(crate) enum Standing {
    NoTable,
    Holder { slots_elsewhere: usize },
    NotHolder,
}

impl Standing {
    /// The slots that earlier holders still use.
    pub(crate) fn slots_elsewhere(self) -> usize {
        match self {
            Self::Holder { slots_elsewhere } => slots_elsewhere,
            Self::NoTable | Self::NotHolder => 0,
        }
    }
}

/// A DynamoDB item as plain JSON.
pub(crate) type Attributes = Map<String, Value>;

/// The narrow view of DynamoDB that the lease needs. Each call is one attempt with no timeout.
pub(crate) trait Table: Send + Sync {
    /// A consistent read. An item that doesn't exist has no attributes.
    fn get<'a>(&'a self, id: &'a str) -> Call<'a, Attributes>;

    /// Sets these attributes and leaves any others, if the item's `revision` is still this one (0
    /// for none). Returns the whole new item, or nothing if the condition failed.
    fn update<'a>(&'a self, id: &'a str, revision: u64, set: Attributes) -> Call<'a, Option<Attributes>>;

    /// Adds one to `wake_ups`, and returns the whole new item.
    fn count_wake_up<'a>(&'a self, id: &'a str) -> Call<'a, Attributes>;
}

impl Request {
    pub(crate) fn action(&self) -> &'static str {
        if *self == Self::Read { "dynamodb:GetItem" } else { "dynamodb:UpdateItem" }
    }

    /// The item as it is afterwards, or nothing if a write came second.
    pub(crate) fn send<'a>(&'a self, table: &'a dyn Table, id: &'a str) -> Call<'a, Option<Item>> {
        Box::pin(async move {
            let attributes = match self {
                Self::Read => Some(table.get(id).await?),
                Self::CountWakeUp => Some(table.count_wake_up(id).await?),
                Self::Write(item) => table.update(id, item.revision, item.next_revision()).await?,
            };
            attributes.map(Item::read).transpose()
        })
    }
}
