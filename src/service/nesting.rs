//! Which Map and Parallel states each event of a history lies in. Here both kinds of state are called *blocks*.
//!
//! A history doesn't say so directly. Each event links to the one before it in its branch, so we follow the links.
//! docs/aws.md lists the rules that AWS links by.

use std::collections::HashMap;

use aws_sdk_sfn::types::{HistoryEvent, HistoryEventType};

/// A position in `Nesting::blocks`.
pub(super) type BlockId = usize;

/// The whole execution. If a history's start was not read, this also stands for the blocks that began in that part.
const EXECUTION: BlockId = 0;

#[derive(Clone, Copy, Default, PartialEq)]
enum Kind {
    #[default]
    Execution,
    Map,
    Parallel,
}

#[derive(Default)]
pub(super) struct Block {
    kind: Kind,
    outer: Option<BlockId>,
    /// The id of its `…StateEntered` event.
    entered: i64,
    /// It gave up whatever was open at the event with this id. AWS adds no event to the branches that it gives up.
    abandoned_at: i64,
    has_failed: bool,
    has_exited: bool,
    /// Of a Map: when it first started, in milliseconds since 1970.
    pub(super) started: Option<u64>,
    /// The id of its latest `…StateStarted` event.
    pub(super) attempt_started: i64,
    /// Of a Map: the items of its latest attempt that have begun, and those that have not.
    pub(super) items_begun: usize,
    items_left: usize,
}

pub(super) struct Nesting {
    pub(super) blocks: Vec<Block>,
    /// The innermost block of each event, by the event's id.
    block_of: HashMap<i64, BlockId>,
}

impl Nesting {
    /// `events` are oldest first.
    pub(super) fn of(events: &[HistoryEvent]) -> Self {
        let mut nesting = Self { blocks: vec![Block::default()], block_of: HashMap::new() };
        for event in events {
            let block = nesting.apply(event);
            nesting.block_of.insert(event.id, block);
        }
        nesting
    }

    /// Returns the block that the event lies in.
    fn apply(&mut self, event: &HistoryEvent) -> BlockId {
        use HistoryEventType::*;
        let current = self.block_of.get(&event.previous_event_id).copied().unwrap_or(EXECUTION);
        let kind = if event.r#type.as_str().starts_with("Map") { Kind::Map } else { Kind::Parallel };
        match event.r#type {
            MapStateEntered | ParallelStateEntered => self.enter(kind, current, event),
            MapStateStarted | ParallelStateStarted => self.start_attempt(kind, current, event),
            MapIterationStarted => {
                self.blocks[current].items_begun += 1;
                self.blocks[current].items_left = self.blocks[current].items_left.saturating_sub(1);
                current
            }
            MapIterationFailed | MapStateFailed | ParallelStateFailed => {
                let id = self.running_block(kind, current).unwrap_or(EXECUTION);
                self.blocks[id].abandoned_at = event.id;
                self.blocks[id].has_failed = event.r#type != MapIterationFailed;
                id
            }
            MapStateExited | ParallelStateExited => {
                let Some(id) = self.outwards(current).find(|id| self.blocks[*id].kind == kind) else { return current };
                self.blocks[id].has_exited = true;
                self.blocks[id].outer.unwrap_or(EXECUTION)
            }
            // A redrive goes on in the blocks that failed, and schedules their tasks again.
            ExecutionFailed | ExecutionTimedOut | ExecutionAborted | ExecutionSucceeded | ExecutionRedriven => {
                self.blocks.iter_mut().for_each(|block| block.has_failed = false);
                self.blocks[EXECUTION].abandoned_at = event.id;
                EXECUTION
            }
            _ => current,
        }
    }

    fn enter(&mut self, kind: Kind, outer: BlockId, event: &HistoryEvent) -> BlockId {
        self.blocks.push(Block { kind, outer: Some(outer), entered: event.id, ..Block::default() });
        self.blocks.len() - 1
    }

    /// A block that is retried gets no `…StateFailed`. Its next `…StateStarted` links to the event that failed in it.
    fn start_attempt(&mut self, kind: Kind, current: BlockId, event: &HistoryEvent) -> BlockId {
        let id = self.running_block(kind, current).unwrap_or_else(|| self.enter(kind, current, event));
        let block = &mut self.blocks[id];
        if block.entered != event.previous_event_id {
            block.abandoned_at = event.id;
        }
        (block.attempt_started, block.items_begun) = (event.id, 0);
        if let Some(details) = &event.map_state_started_event_details {
            block.items_left = details.length.try_into().unwrap_or(0);
            block.started.get_or_insert(time_of(event));
        }
        id
    }

    fn running_block(&self, kind: Kind, current: BlockId) -> Option<BlockId> {
        self.outwards(current).find(|id| self.blocks[*id].kind == kind && !self.blocks[*id].has_failed)
    }

    fn outwards(&self, innermost: BlockId) -> impl Iterator<Item = BlockId> {
        std::iter::successors(Some(innermost), |id| self.blocks[*id].outer)
    }

    /// Innermost first.
    pub(super) fn blocks_of(&self, event: &HistoryEvent) -> impl Iterator<Item = BlockId> {
        self.outwards(self.block_of[&event.id])
    }

    /// Whether the event's branch has been given up since.
    pub(super) fn is_abandoned(&self, event: &HistoryEvent) -> bool {
        self.blocks_of(event).any(|id| self.blocks[id].abandoned_at >= event.id)
    }

    /// The items that each Map has yet to begin, if it is still at work.
    pub(super) fn items_left(&self, events: &[HistoryEvent]) -> HashMap<BlockId, usize> {
        let at_work = events.iter().filter(|event| !self.is_abandoned(event)).flat_map(|event| self.blocks_of(event));
        let left = at_work.filter(|id| !self.blocks[*id].has_exited).map(|id| (id, self.blocks[id].items_left));
        left.filter(|(_, items)| *items > 0).collect()
    }
}

/// In milliseconds since 1970.
pub(super) fn time_of(event: &HistoryEvent) -> u64 {
    (event.timestamp.as_secs_f64() * 1_000.0) as u64
}
