//! The item of an activity or a named limit in the table.
//! This is stored data: docs/internals/contributing.md describes the format.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::stored::{self, Edited, Stored};
use super::{Attributes, BackPressure, Crashes, Digest, GroupStarts, Millis, Recent};
use crate::service::ServiceError;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Item {
    /// Every write adds one, on the condition that nobody else has.
    pub(crate) revision: u64,
    /// The only worker that may poll.
    pub(crate) holder: Option<Claim>,
    /// The holder's. Older items have none, and their holder's right lasts as long as its claim.
    pub(crate) renewal: Option<Renewal>,
    /// Why the holder claims nothing, or the error that the last one stopped with.
    pub(crate) holdup: Option<Holdup>,
    /// The invocation that waits to take over.
    pub(crate) standby: Option<Claim>,
    /// Earlier holders that still have tasks in hand.
    pub(crate) finishing: Vec<Claim>,
    pub(crate) crashes: Crashes,
    /// The rate allows the next start at this time, which was `next_start_in` away when written.
    pub(crate) next_start: Millis,
    pub(crate) next_start_in: Millis,
    pub(crate) group_starts: GroupStarts,
    /// Shared, since a drain copies the item at each turn of its loop.
    #[serde(skip_serializing_if = "Recent::is_blank")]
    pub(crate) recent: Arc<Recent>,
    #[serde(flatten)]
    pub(crate) back_pressure: BackPressure,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Claim {
    pub(crate) owner: String,
    /// All of its owner's work has ended by then.
    pub(crate) expires: Millis,
    /// Of a holder in Lambda: it opens no poll after this. Of a finishing worker: its right to poll lapsed then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) last_poll: Option<Millis>,
    /// Of a finishing worker: its tasks in hand.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) slots: Option<usize>,
    /// How many of those each group has, if it has said so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) groups: Option<BTreeMap<Digest, usize>>,
    /// During a watch for crashes: the inputs that its owner may be running.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) in_hand: BTreeSet<Digest>,
}

/// What a holder renews.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Renewal {
    pub(crate) owner: String,
    /// All its polls have ended by then, and another worker may take the lease.
    pub(crate) lapses: Millis,
    /// The most tasks that it may have in hand.
    pub(crate) slots: usize,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Holdup {
    pub(crate) reason: String,
    pub(crate) detail: String,
}

impl Holdup {
    /// The reason of a worker that has stopped claiming for good.
    pub(crate) const ERROR: &str = "error";
}

impl Claim {
    /// Of a finishing worker: whether it lost the lease by not renewing, so that it is probably dead.
    pub(crate) fn has_lapsed(&self) -> bool {
        self.last_poll.is_some()
    }
}

impl Stored for Item {
    const REPAIR: &str = "delete it. That loses only its pauses, its overrides and what the worker has learned";

    fn impossible_attribute(&self) -> Option<&'static str> {
        self.back_pressure.impossible_attribute()
    }
}

impl Edited for Item {
    fn revision(&self) -> u64 {
        self.revision
    }
}

impl Item {
    pub(crate) fn read(attributes: Attributes) -> Result<Self, ServiceError> {
        stored::read(attributes)
    }

    /// What a write of this item sets.
    pub(crate) fn next_revision(&self) -> Attributes {
        stored::after(self.revision, self)
    }

    /// Whether the two differ only in what can wait for the next write.
    pub(super) fn is_nearly(&self, other: &Self) -> bool {
        let rest = Self { back_pressure: other.back_pressure.clone(), recent: other.recent.clone(), ..self.clone() };
        self.back_pressure.is_nearly(&other.back_pressure) && rest == *other
    }

    /// When the holder's right to poll ends, unless it renews.
    fn lapses(&self) -> Option<Millis> {
        let holder = self.holder.as_ref()?;
        Some(self.renewal.as_ref().map_or(holder.expires, |renewal| renewal.lapses))
    }

    /// The holder, unless its right to poll has lapsed.
    pub(crate) fn live_holder(&self, now: Millis) -> Option<&Claim> {
        if self.lapses()? > now { self.holder.as_ref() } else { None }
    }

    /// When the holder is due to hand the lease over, or will lose it if it has stopped renewing.
    pub(super) fn free_by(&self) -> Option<Millis> {
        let last_poll = self.holder.as_ref()?.last_poll;
        last_poll.into_iter().chain(self.lapses()).min()
    }
}

/// What the operator's commands need.
#[cfg(feature = "main")]
impl Item {
    /// A claim that holds the queue up though its owner has stopped renewing it.
    pub(crate) fn silent_claim(&self, now: Millis) -> Option<&Claim> {
        // A live holder's right to poll always covers a whole poll, unless its invocation ends sooner.
        let is_overdue = |holder: &&Claim| match &self.renewal {
            Some(renewal) => renewal.lapses < holder.expires && renewal.lapses < now + super::STANDBY_WINDOW,
            None => false,
        };
        let holder = self.holder.iter().filter(is_overdue);
        let lapsed = self.finishing.iter().filter(|claim| claim.has_lapsed());
        holder.chain(lapsed).filter(|claim| claim.expires > now).max_by_key(|claim| claim.expires)
    }

    pub(crate) fn free_by_force(&mut self, now: Millis) {
        self.holder.iter().chain(&self.finishing).for_each(|claim| self.crashes.note(claim, now));
        if self.holder.take().is_some() {
            self.group_starts.unseen_until = now;
        }
        self.renewal = None;
        self.holdup = None;
        self.finishing.clear();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn stored() -> Attributes {
        serde_json::from_str(include_str!("../../tests/stored/lease-item-1.json")).unwrap()
    }

    #[test]
    fn an_item_of_format_1_opens_whole() {
        let item = Item::read(stored()).unwrap();
        assert_eq!((item.finishing[0].slots, item.back_pressure.breaker_pause), (Some(2), Some(20_000)));
        assert_written_back_whole(stored());
    }

    #[track_caller]
    fn assert_written_back_whole(stored: Attributes) {
        let item = Item::read(stored.clone()).unwrap();
        let mut written = item.next_revision();
        assert_eq!(written.insert("revision".to_owned(), json!(item.revision)), Some(json!(item.revision + 1)));
        // A write leaves alone what it doesn't set.
        for (name, value) in stored.iter().filter(|(name, _)| *name != "id" && *name != "wake_ups") {
            let mut kept = written[name].clone();
            // An older pause gains its kind.
            if value.is_object() && value.get("kind").is_none() {
                kept.as_object_mut().unwrap().remove("kind");
            }
            assert_eq!(kept, *value, "{name}");
        }
    }

    #[test]
    fn every_item_that_a_release_has_written_opens_whole() {
        for text in [
            include_str!("../../tests/stored/f683321/lease-holder-and-standby.json"),
            include_str!("../../tests/stored/f683321/lease-hand-over.json"),
            include_str!("../../tests/stored/f683321/lease-run-holder-breaker-open.json"),
            include_str!("../../tests/stored/f683321/lease-free-and-paused.json"),
            include_str!("../../tests/stored/lease-item-1-renewed.json"),
            include_str!("../../tests/stored/lease-item-1-named-limit.json"),
            include_str!("../../tests/stored/lease-item-1-probing.json"),
            include_str!("../../tests/stored/lease-item-1-throttled.json"),
            include_str!("../../tests/stored/lease-item-1-more-inputs.json"),
            include_str!("../../tests/stored/lease-item-1-groups.json"),
            include_str!("../../tests/stored/lease-item-1-recent.json"),
        ] {
            assert_written_back_whole(serde_json::from_str(text).unwrap());
        }
    }

    #[test]
    fn an_older_pause_gets_its_kind() {
        let read = |text| Item::read(serde_json::from_str(text).unwrap()).unwrap().back_pressure;
        let open = read(include_str!("../../tests/stored/f683321/lease-run-holder-breaker-open.json"));
        let paused = json!({"until": null, "cause": "an operator paused it"});
        let kinds = [open.pause, serde_json::from_value(paused).unwrap()].map(|pause| pause.unwrap().kind);
        assert_eq!(kinds, [crate::lease::PauseKind::Breaker, crate::lease::PauseKind::Operator]);
    }

    #[test]
    fn a_circuit_breaker_pause_that_lost_its_kind_gets_it_back() {
        for cause in [
            "the circuit breaker's probe failed with KeyError",
            "10 failures in a row opened the circuit breaker, and the last error was KeyError",
        ] {
            let pause: crate::lease::Pause = serde_json::from_value(json!({"until": 1, "cause": cause})).unwrap();
            assert_eq!(pause.kind, crate::lease::PauseKind::Breaker, "{cause}");
        }
    }

    #[test]
    fn another_format_and_a_damaged_item_are_refused_with_the_fix() {
        for (name, value, fix) in [("format", json!(2), "upgrade"), ("holder", json!("me"), "damaged at holder")] {
            let mut attributes = stored();
            attributes[name] = value;
            assert!(Item::read(attributes).unwrap_err().to_string().contains(fix));
        }
    }
}
