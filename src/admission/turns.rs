//! Which of a named limit's activities gets the next start.
//!
//! Each start puts its activity ahead by the call's cost over the activity's weight, and the one that is least
//! ahead goes next. All leads count from that of the activity that went last, and none falls below zero. So a queue
//! that was idle saves nothing up, but goes first when it has a task. This is start-time fair queueing.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::{Blocked, Reason};

/// A busy queue's next task is a poll's round trip away, and its turn is kept for this long. Otherwise slots that
/// come free together would go to whoever has a task in hand, whatever the weights.
const TIME_FOR_NEXT_TASK: Duration = Duration::from_millis(250);

/// By the activity's name. They are kept in the table, so that shares hold across invocations.
type Leads = BTreeMap<String, f64>;

pub(super) struct Turns(BTreeMap<String, Member>);

struct Member {
    weight: f64,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    /// No queue has had a task in this drain yet.
    Unknown,
    Absent,
    /// It has a call that only the named limit holds back. It is busy if that came promptly after its last start.
    Ready {
        is_busy: bool,
    },
    Started {
        at: Instant,
        is_busy: bool,
    },
}

impl Turns {
    pub(super) fn new(weights: impl Iterator<Item = (String, usize)>) -> Self {
        Self(weights.map(|(name, weight)| (name, Member { weight: weight as f64, stage: Stage::Unknown })).collect())
    }

    fn member(&mut self, name: &str) -> &mut Member {
        self.0.get_mut(name).expect("only the activities under a limit ask it")
    }

    pub(super) fn get_in_line(&mut self, name: &str, now: Instant) {
        // The first polls open together, so the other queues' tasks may be just behind this one.
        for other in self.0.values_mut().filter(|member| matches!(member.stage, Stage::Unknown)) {
            other.stage = Stage::Started { at: now, is_busy: true };
        }
        let member = self.member(name);
        member.stage = match member.stage {
            Stage::Unknown | Stage::Absent => Stage::Ready { is_busy: false },
            Stage::Started { at, .. } => Stage::Ready { is_busy: now - at <= TIME_FOR_NEXT_TASK },
            ready @ Stage::Ready { .. } => ready,
        };
    }

    /// It has no call ready and will have none soon. True if that is news.
    pub(super) fn leave_line(&mut self, name: &str) -> bool {
        let member = self.member(name);
        let was_in_line = !matches!(member.stage, Stage::Unknown | Stage::Absent);
        if was_in_line {
            member.stage = Stage::Absent;
        }
        was_in_line
    }

    /// Those that would go before it. Of two with the same lead, that is the heavier.
    fn before(&self, name: &str, leads: &Leads) -> impl Iterator<Item = &Member> {
        let rank = |name: &str| (leads.get(name).copied().unwrap_or(0.0), -self.0[name].weight);
        let own = rank(name);
        self.0.iter().filter(move |(other, _)| rank(other) < own).map(|(_, member)| member)
    }

    pub(super) fn is_first_of_all(&self, name: &str, leads: &Leads) -> bool {
        self.before(name, leads).next().is_none()
    }

    pub(super) fn check(&self, name: &str, leads: &Leads, now: Instant) -> Result<(), Blocked> {
        for before in self.before(name, leads) {
            match before.stage {
                Stage::Ready { .. } => return Err(Blocked::by(Reason::NamedLimit)),
                Stage::Started { at, is_busy: true } if now < at + TIME_FOR_NEXT_TASK => {
                    return Err(Blocked::until(Reason::NamedLimit, at + TIME_FOR_NEXT_TASK));
                }
                Stage::Started { .. } | Stage::Unknown | Stage::Absent => {}
            }
        }
        Ok(())
    }

    pub(super) fn take(&mut self, name: &str, cost: f64, leads: &mut Leads, now: Instant) {
        let own_lead = leads.get(name).copied().unwrap_or(0.0);
        leads.retain(|name, _| self.0.contains_key(name));
        for lead in leads.values_mut() {
            *lead = (*lead - own_lead).max(0.0);
        }
        let member = self.member(name);
        leads.insert(name.to_owned(), cost / member.weight);
        member.stage = Stage::Started { at: now, is_busy: matches!(member.stage, Stage::Ready { is_busy: true }) };
    }
}
