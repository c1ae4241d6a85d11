//! What workers share through the table: who may poll an activity (its *lease*), and what holds it back (its `state`).

mod claim;
mod clock;
mod crashes;
mod digest;
#[cfg(feature = "dynamodb")]
pub(crate) mod dynamodb;
mod edits;
mod elector;
mod item;
mod memory;
mod needs;
mod recent;
mod state;
mod stay_record;
pub(crate) mod stored;
#[cfg(test)]
mod tests;
pub(crate) mod wake_ups;

pub(crate) use claim::{CLOCK_MARGIN, STANDBY_WINDOW, Tenure, Terms};
pub(crate) use clock::{Clock, Millis, Now, millis, time_of};
pub(crate) use crashes::{Crashes, MOST_WATCHED};
pub(crate) use digest::{Digest, GroupKey};
pub(crate) use elector::{Lease, News, Request, Step};
pub(crate) use item::{BlockedReason, Item, MOST_GROUP_STARTS};
pub(crate) use memory::MemoryTable;
pub(crate) use needs::{GroupSlots, Holding, Needs, SlotsElsewhere, Standing};
pub(crate) use recent::{HeldTasks, NOT_HELD, Recent};
pub(crate) use state::*;
pub(crate) use stay_record::StayRecord;
#[cfg(feature = "stand-in")]
pub(crate) use stored::Attributes;
pub(crate) use stored::Table;
