//! What a drain asks of its lease, and what the lease allows it in return.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::clock::Millis;
use super::digest::Digest;
use super::item::BlockedReason;
use super::recent::{HeldTasks, Recent};
use super::stay_record::StayRecord;

/// What the lease has to cover, and what the item should say of this worker.
#[derive(Clone, Default)]
pub(crate) struct Needs {
    /// The drain would poll, now or later.
    pub(crate) wants_polls: bool,
    /// It has polls open, or tasks that have yet to start.
    pub(crate) is_claiming: bool,
    /// Under a named limit: it has polls that can't be ended, and that are not worth keeping a successor waiting for.
    pub(crate) has_last_polls: bool,
    /// The slots that its open polls and its tasks are using.
    pub(crate) slots: usize,
    /// The concurrency in force, and the time between two starts. A successor goes by these if this worker dies.
    pub(crate) concurrency: Option<usize>,
    pub(crate) start_interval: Millis,
    /// When its rate allows the next start, if it has made one.
    pub(crate) next_start: Option<Millis>,
    /// Its state has changed in a way that others must see soon, such as by a new pause.
    pub(crate) has_urgent_state: bool,
    /// For `status`: why it takes no tasks, what it has done lately, and the tasks that it has.
    pub(crate) blocked: Option<BlockedReason>,
    pub(crate) recent: Option<Arc<Recent>>,
    pub(crate) held_tasks: HeldTasks,
    /// During a crash watch: the inputs that it may be running, and the suspects that have run and killed nothing.
    pub(crate) running_inputs: BTreeSet<Digest>,
    pub(crate) cleared_suspects: BTreeSet<Digest>,
    /// For a successor: how much longer it may stay.
    pub(crate) stay: StayRecord,
    /// For a successor: the slots that each group is using.
    pub(crate) group_slots: Option<BTreeMap<Digest, usize>>,
    /// For a successor: the last start of each group that may not start again yet. Those that wait longest come first.
    pub(crate) group_starts: Option<Vec<(Digest, Millis)>>,
}

/// What a worker may do, as far as one lease goes.
#[derive(Clone, Copy)]
pub(crate) enum Standing {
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
    /// Of holders that stopped renewing. The first of these come free at `lapsed_until`.
    pub(crate) of_lapsed_holders: usize,
    pub(crate) lapsed_until: Option<Millis>,
}

/// The same, group by group.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct GroupSlots {
    pub(crate) known: BTreeMap<Digest, usize>,
    /// A holder that died never said whose these are, so any group may have them.
    pub(crate) unknown: usize,
}

impl Standing {
    /// For a scope that needs no lease of its own: a group, or any scope of a worker whose table is in memory.
    pub(crate) fn without_lease(slots_elsewhere: usize) -> Self {
        let elsewhere = SlotsElsewhere { all: slots_elsewhere, ..SlotsElsewhere::default() };
        Self::Holder(Holding { may_poll: true, lapses: Millis::MAX, renewed_slots: usize::MAX, elsewhere })
    }

    pub(crate) fn may_poll(self) -> bool {
        matches!(self, Self::Holder(Holding { may_poll: true, .. }))
    }

    /// A handler's thread may wake from a freeze before the drain has seen that the lease is lost.
    pub(crate) fn is_held_at(self, now: Millis) -> bool {
        matches!(self, Self::Holder(holding) if now <= holding.lapses)
    }

    pub(crate) fn slots_elsewhere(self) -> SlotsElsewhere {
        match self {
            Self::Holder(holding) => holding.elsewhere,
            Self::NotHolder => SlotsElsewhere::default(),
        }
    }
}
