//! Who may poll an activity, when invocations and `run` workers share a table.

mod back_pressure;
mod clock;
mod crashes;
#[cfg(feature = "dynamodb")]
pub(crate) mod dynamodb;
mod edits;
mod elector;
mod groups;
mod inputs;
mod item;
mod overrides;
mod pace;
mod pause;
mod recent;
pub(crate) mod stored;
mod terms;
#[cfg(test)]
mod tests;
pub(crate) mod wake_ups;

use serde_json::{Map, Value};

use crate::service::Call;
pub(crate) use back_pressure::{BackPressure, Mean, MissingUnits, Place, Round, Row, UnitsAccount};
pub(crate) use clock::{Clock, Millis, Now, millis, time_of};
pub(crate) use crashes::{Crashes, MOST_WATCHED};
pub(crate) use edits::STANDBY_WINDOW;
pub(crate) use elector::{Lease, Needs, News, Step};
pub(crate) use groups::{
    GroupKey, GroupSlots, GroupStarts, GroupThrottle, GroupsElsewhere, HeldGroup, MOST_GROUPS, StoredGroups,
};
pub(crate) use inputs::{Digest, Excuse, ThrottledInput, ThrottledInputs};
pub(crate) use item::{Holdup, Item};
pub(crate) use overrides::Overrides;
pub(crate) use pace::{Burst, Chance, Dip, Pace};
pub(crate) use pause::{Pause, PauseKind};
pub(crate) use recent::{NOT_HELD, Recent};
pub(crate) use terms::{CLOCK_MARGIN, Tenure, Terms};

/// What a worker may do, as far as one lease goes.
#[derive(Clone, Copy)]
pub(crate) enum Standing {
    NoTable,
    Holder(Holding),
    NotHolder,
}

#[derive(Clone, Copy)]
pub(crate) struct Holding {
    /// Whether it will hold the lease for a whole poll and its task, and can see the table.
    pub(crate) may_poll: bool,
    /// Unless it renews, another worker may hold the lease from then on.
    pub(crate) lapses: Millis,
    /// The most slots that it has told the table of, and that a successor would leave to it.
    pub(crate) renewed_slots: usize,
    pub(crate) elsewhere: SlotsElsewhere,
}

/// The slots that earlier holders still have.
#[derive(Clone, Copy, Default)]
pub(crate) struct SlotsElsewhere {
    pub(crate) all: usize,
    /// Of those that stopped renewing. The first of these come free at `lapsed_until`.
    pub(crate) of_lapsed_holders: usize,
    pub(crate) lapsed_until: Option<Millis>,
}

impl Standing {
    pub(crate) fn may_poll(self) -> bool {
        matches!(self, Self::NoTable | Self::Holder(Holding { may_poll: true, .. }))
    }

    /// A handler's thread may wake from a freeze before the drain has seen that the lease is lost.
    pub(crate) fn is_held_at(self, now: Millis) -> bool {
        match self {
            Self::NoTable => true,
            Self::Holder(holding) => now <= holding.lapses,
            Self::NotHolder => false,
        }
    }

    pub(crate) fn slots_elsewhere(self) -> SlotsElsewhere {
        match self {
            Self::Holder(holding) => holding.elsewhere,
            Self::NoTable | Self::NotHolder => SlotsElsewhere::default(),
        }
    }
}

/// A DynamoDB item as plain JSON.
pub(crate) type Attributes = Map<String, Value>;

/// The narrow view of DynamoDB that leases and jobs need. Each call is one attempt with no timeout.
pub(crate) trait Table: Send + Sync {
    /// A consistent read. An item that doesn't exist has no attributes.
    fn get<'a>(&'a self, id: &'a str) -> Call<'a, Attributes>;

    /// Sets these attributes and leaves any others, if the item's `revision` is still this one (0
    /// for none). Returns the whole new item, or nothing if the condition failed.
    fn update<'a>(&'a self, id: &'a str, revision: u64, set: Attributes) -> Call<'a, Option<Attributes>>;

    /// Adds one to `wake_ups`, and returns the whole new item.
    fn count_wake_up<'a>(&'a self, id: &'a str) -> Call<'a, Attributes>;

    /// An item that doesn't exist is no error.
    fn delete<'a>(&'a self, id: &'a str) -> Call<'a, ()>;
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Request {
    Read,
    /// Counts a wake-up, and then reads.
    CountWakeUp,
    Write(Box<Item>),
}

impl Request {
    pub(crate) fn action(&self) -> &'static str {
        if *self == Self::Read { stored::GET } else { stored::UPDATE }
    }

    /// The item as it is afterwards, or nothing if a write came second.
    pub(crate) fn send<'a>(&'a self, table: &'a dyn Table, id: &'a str) -> Call<'a, Option<Item>> {
        Box::pin(async move {
            let attributes = match self {
                Self::Read => Some(table.get(id).await?),
                Self::CountWakeUp => {
                    wake_ups::add_one(table, id).await?;
                    Some(table.get(id).await?)
                }
                Self::Write(item) => table.update(id, item.revision, item.next_revision()).await?,
            };
            attributes.map(Item::read).transpose()
        })
    }
}
