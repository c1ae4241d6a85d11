//! The item of an activity or a named limit in the table.
//! This is stored data: docs/internals/contributing.md describes the format.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::claim::{Claim, Renewal};
use super::clock::{Millis, is_zero};
use super::crashes::Crashes;
use super::digest::Digest;
use super::recent::Recent;
use super::state::{BackPressure, MOST_GROUPS};
use super::stay_record::StayRecord;
use super::stored::{self, Attributes, Edited, Stored};
use crate::service::ServiceError;

/// The groups whose last starts can be handed to a successor. They take about 130 KB.
pub(crate) const MOST_GROUP_STARTS: usize = 5_000;
/// DynamoDB refuses an item of 400 KB, and then no worker could take the lease. This is counted as JSON, which is longer.
const MAX_ITEM_BYTES: usize = 295_000;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Item {
    /// Every write adds one, on the condition that nobody else has.
    pub(crate) revision: u64,
    /// The only worker that may poll.
    pub(crate) holder: Option<Claim>,
    /// The holder's. Older items have none, and their holder's right lasts as long as its claim.
    pub(crate) renewal: Option<Renewal>,
    /// Why the holder takes no tasks, or the error that the last one stopped with.
    #[serde(rename = "holdup")]
    pub(crate) blocked: Option<BlockedReason>,
    /// The invocation that waits to take over.
    pub(crate) standby: Option<Claim>,
    /// Earlier holders that still have unfinished tasks.
    pub(crate) finishing: Vec<Claim>,
    pub(crate) crashes: Crashes,
    /// The rate allows the next start at this time, which was `next_start_in` away when written.
    pub(crate) next_start: Millis,
    pub(crate) next_start_in: Millis,
    /// This and the next two are shared, since a drain copies the item at each pass of its loop.
    pub(crate) group_starts: Arc<GroupStarts>,
    /// The starts that `group_starts` has no room for: `Digest::short`, and the time in seconds, rounded up.
    pub(crate) more_group_starts: Arc<BTreeMap<u32, u64>>,
    #[serde(skip_serializing_if = "Recent::is_blank")]
    pub(crate) recent: Arc<Recent>,
    #[serde(skip_serializing_if = "StayRecord::is_blank")]
    pub(crate) stay: StayRecord,
    #[serde(flatten)]
    pub(crate) back_pressure: BackPressure,
}

/// What a holder leaves to its successor, so that no group passes its rate.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct GroupStarts {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    last: BTreeMap<Digest, Millis>,
    /// A holder that lost the lease said nothing, and may have started any group until then.
    #[serde(skip_serializing_if = "is_zero")]
    unseen_until: Millis,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct BlockedReason {
    pub(crate) reason: String,
    pub(crate) detail: String,
}

impl BlockedReason {
    /// The reason of a worker that has stopped claiming for good.
    pub(crate) const ERROR: &str = "error";
}

impl Stored for Item {
    const REPAIR: &str = "delete it. That loses only its pauses, its overrides and what the worker has learned";

    fn impossible_attribute(&self) -> Option<&'static str> {
        self.back_pressure.scope.impossible_attribute()
    }
}

impl Edited for Item {
    fn revision(&self) -> u64 {
        self.revision
    }

    /// Each list has a bound of its own, but all of them at once would be too large.
    fn after(&self, revision: u64) -> Attributes {
        let mut item = Cow::Borrowed(self);
        loop {
            let attributes = stored::after(revision, &*item);
            let bytes = serde_json::to_vec(&attributes).map_or(0, |json| json.len());
            if bytes <= MAX_ITEM_BYTES || !item.to_mut().back_pressure.shrink() {
                return attributes;
            }
        }
    }
}

impl Item {
    pub(crate) fn read(attributes: Attributes) -> Result<Self, ServiceError> {
        stored::read(attributes)
    }

    /// For an operator's change, after which tasks leave at another rate.
    #[cfg(feature = "main")]
    pub(crate) fn forget_rate(&mut self) {
        Arc::make_mut(&mut self.recent).ran_dry();
    }

    /// What a write of this item sets.
    pub(crate) fn next_revision(&self) -> Attributes {
        self.after(self.revision)
    }

    /// The last start of each group that may not start again yet. Some have only `Digest::from_short`.
    pub(crate) fn group_starts(&self) -> impl Iterator<Item = (Digest, Millis)> {
        let whole = self.group_starts.last.iter().map(|(digest, at)| (*digest, *at));
        whole.chain(self.more_group_starts.iter().map(|(short, at)| (Digest::from_short(*short), at * 1_000)))
    }

    /// Until when any group may have started without the item saying so.
    pub(crate) fn unseen_group_starts_until(&self) -> Millis {
        self.group_starts.unseen_until
    }

    pub(super) fn assume_every_group_started(&mut self, at: Millis) {
        Arc::make_mut(&mut self.group_starts).unseen_until = at;
    }

    /// Those that wait longest must come first. An earlier release reads only the first thousand, and starts no other
    /// group until one of those may start again. By then the rest may too, so it passes no rate.
    pub(crate) fn set_group_starts(&mut self, starts: &[(Digest, Millis)]) {
        let (mut last, mut more) = (BTreeMap::new(), BTreeMap::new());
        for (digest, at) in starts {
            let is_whole = *digest != Digest::from_short(digest.short());
            if is_whole && last.len() < MOST_GROUPS {
                last.insert(*digest, *at);
            } else {
                more.entry(digest.short()).or_insert(at.div_ceil(1_000));
            }
        }
        Arc::make_mut(&mut self.group_starts).last = last;
        self.more_group_starts = Arc::new(more);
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
            Some(renewal) => renewal.lapses < holder.expires && renewal.lapses < now + super::claim::STANDBY_WINDOW,
            None => false,
        };
        let holder = self.holder.iter().filter(is_overdue);
        let lapsed = self.finishing.iter().filter(|claim| claim.has_lapsed());
        holder.chain(lapsed).filter(|claim| claim.expires > now).max_by_key(|claim| claim.expires)
    }

    pub(crate) fn free_by_force(&mut self, now: Millis) {
        self.holder.iter().chain(&self.finishing).for_each(|claim| self.crashes.note(claim, now));
        if self.holder.take().is_some() {
            self.assume_every_group_started(now);
        }
        self.renewal = None;
        self.blocked = None;
        self.finishing.clear();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::lease::{CallSeq, Failing, Pace, Pause, PauseKind, Phase, ProbeDown, StoredGroup, ThrottledInput};

    fn stored() -> Attributes {
        serde_json::from_str(include_str!("../../tests/stored/lease-item-1.json")).unwrap()
    }

    #[test]
    fn an_item_of_format_1_opens_whole() {
        let item = Item::read(stored()).unwrap();
        assert_eq!(
            (item.finishing[0].slots, item.back_pressure.scope.backoff.pause_length(PauseKind::Breaker)),
            (Some(2), Some(20_000))
        );
        assert_written_back_whole(stored());
    }

    /// Each release steers in its own way, so this turns into a phase. The learned rate itself has to stay.
    fn remove_what_steers_a_pace(attribute: &str, value: &mut Value) {
        if let ("pace", Some(pace)) = (attribute, value.as_object_mut()) {
            pace.retain(|field, _| !["ceiling", "floor", "early_cuts"].contains(&field.as_str()));
        }
        let groups = value.get_mut("held").and_then(Value::as_object_mut).filter(|_| attribute == "groups");
        for group in groups.into_iter().flat_map(|groups| groups.values_mut()) {
            for steering in ["/p/1", "/p/2", "/v/3", "/v/4"] {
                group.pointer_mut(steering).map(Value::take);
            }
            group.as_object_mut().unwrap().remove("s");
        }
    }

    #[track_caller]
    fn assert_written_back_whole(stored: Attributes) {
        let item = Item::read(stored.clone()).unwrap();
        let mut written = item.next_revision();
        assert_eq!(written.insert("revision".to_owned(), json!(item.revision)), Some(json!(item.revision + 1)));
        // A write leaves alone what it doesn't set.
        for (name, value) in stored.iter().filter(|(name, _)| !["id", "wake_ups", "burst"].contains(&name.as_str())) {
            let (mut kept, mut value) = (written[name].clone(), value.clone());
            [&mut kept, &mut value].into_iter().for_each(|it| remove_what_steers_a_pace(name, it));
            // An older pause gains its kind.
            if value.is_object() && value.get("kind").is_none() {
                kept.as_object_mut().unwrap().remove("kind");
            }
            assert_eq!(kept, value, "{name}");
        }
    }

    #[test]
    fn a_pace_that_was_stored_without_a_phase_keeps_its_rate_and_gains_one() {
        let dip = json!({"length": 40.0, "back_to": 4.5, "calls": 12.0, "throttles": 1.0});
        let probe = ProbeDown { length: 40.0, back_to: 4.5, calls: 12.0, rejections: 1.0 };
        for (ceiling, dip, phase) in [
            (Value::Null, Value::Null, Phase::SlowStart { from: 3.0 }),
            (json!(3.75), Value::Null, Phase::ProbeUp { from: 3.5 }),
            (json!(5.25), dip, Phase::ProbeDown(probe)),
        ] {
            let stored = json!({"per_second": 3.5, "ceiling": ceiling, "floor": 3.0, "dip": dip, "early_cuts": 2,
                "has_long_window": true, "throttled_at": 7});
            let pace = Pace { per_second: 3.5, phase, has_long_window: true, throttled_at: 7, ..Pace::default() };
            assert_eq!(serde_json::from_value::<Pace>(stored).unwrap(), pace);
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
            include_str!("../../tests/stored/lease-item-1-many-groups.json"),
            include_str!("../../tests/stored/lease-item-1-recent.json"),
            include_str!("../../tests/stored/lease-item-1-held-tasks.json"),
            include_str!("../../tests/stored/lease-item-1-overloaded.json"),
            include_str!("../../tests/stored/lease-item-1-in-doubt.json"),
        ] {
            assert_written_back_whole(serde_json::from_str(text).unwrap());
        }
    }

    /// That release listed the groups that had failed or been told to wait long. Now each group has its own mark, which its state implies.
    #[test]
    fn groups_that_were_stored_without_marks_open_whole_and_gain_them() {
        let mut stored: Attributes =
            serde_json::from_str(include_str!("../../tests/stored/lease-item-1-groups.json")).unwrap();
        let item = Item::read(stored.clone()).unwrap();
        let mut written = item.next_revision();
        for group in written["groups"]["held"].as_object_mut().unwrap().values_mut() {
            assert!(group.as_object_mut().unwrap().remove("a").is_some(), "{group} should be marked as failing");
        }
        // A pace's ceiling and floor become its phase.
        let paced = &mut stored["groups"]["held"][Digest::of("42").to_string()];
        (paced["p"][1], paced["p"][2]) = (paced["p"][0].clone(), json!(0));
        assert_eq!(written["groups"], json!({"held": stored["groups"]["held"]}));
        stored.remove("groups");
        assert_written_back_whole(stored);

        let throttled = &item.back_pressure.groups.each[&Digest::of("42")].state;
        assert_eq!(throttled.learned_rate(), Some(2.3));
        assert_eq!(throttled.pause_at(1_800_000_000_000).map(Pause::end), Some(1_800_003_600_000));
    }

    fn starts(groups: usize) -> Vec<(Digest, Millis)> {
        (0..groups).map(|number| (Digest::of(&number.to_string()), 1_800_000_900_001 - number as u64)).collect()
    }

    #[test]
    fn the_starts_that_wait_longest_are_where_an_earlier_release_reads_them_and_no_start_moves_back() {
        let (mut item, starts) = (Item::default(), starts(MOST_GROUPS + 2));
        item.set_group_starts(&starts);
        let item = Item::read(item.next_revision()).unwrap();
        assert_eq!(item.group_starts.last, starts[..MOST_GROUPS].iter().copied().collect());
        let more = BTreeMap::from_iter(item.group_starts().skip(MOST_GROUPS));
        let short = |position: usize| Digest::from_short(starts[position].0.short());
        assert_eq!(more, [(short(MOST_GROUPS), 1_800_000_900_000), (short(MOST_GROUPS + 1), 1_800_000_899_000)].into());

        let mut rewritten = Item::default();
        rewritten.set_group_starts(&Vec::from_iter(more));
        assert_eq!((rewritten.group_starts.last.len(), rewritten.more_group_starts.len()), (0, 2));
    }

    #[test]
    fn an_item_with_every_list_full_fits_and_keeps_the_starts_and_an_operators_orders() {
        let mut item = Item::default();
        item.set_group_starts(&starts(MOST_GROUP_STARTS));
        let (now, state) = (1_800_000_000_000, &mut item.back_pressure);
        for (digest, _) in starts(MOST_GROUPS) {
            let failing = Some(Failing { since: CallSeq::new(now, 0), latest: CallSeq::new(now, 0) });
            let mut group = StoredGroup { name: "x".repeat(40).into(), kept_until: now, failing, ..Default::default() };
            group.state.pacing.pace =
                Some(Pace { per_second: 1.5, throttled_at: now, wait: 60_000, ..Pace::default() });
            state.groups.each.insert(digest, group);
            state.inputs.edit().insert(digest, ThrottledInput { at: now, wait: 5_000, ..Default::default() });
        }
        state.groups.more_failing.extend(4_000_000_000..4_000_005_000);
        state.inputs.more = Arc::new((4_000_000_000..4_000_005_000).collect());
        state.edit(Some("paused"), now, |group| group.operator.pause = Some(Pause::by_operator(None)));

        let written = item.next_revision();
        assert!(json!(written).to_string().len() <= MAX_ITEM_BYTES);
        let read = Item::read(written).unwrap();
        assert_eq!(read.group_starts().count(), MOST_GROUP_STARTS);
        assert!(read.back_pressure.groups.each.contains_key(&Digest::of("paused")));
        assert!(read.back_pressure.groups.each.len() > MOST_GROUPS / 4, "it should forget no more than it has to");
    }

    #[test]
    fn an_older_pause_gets_its_kind() {
        let read = |text| Item::read(serde_json::from_str(text).unwrap()).unwrap().back_pressure;
        let open = read(include_str!("../../tests/stored/f683321/lease-run-holder-breaker-open.json"));
        let paused = json!({"until": null, "cause": "an operator paused it"});
        let kinds =
            [open.scope.backoff.pause, serde_json::from_value(paused).unwrap()].map(|pause| pause.unwrap().kind);
        assert_eq!(kinds, [PauseKind::Breaker, PauseKind::Operator]);
    }

    #[test]
    fn a_circuit_breaker_pause_that_lost_its_kind_gets_it_back() {
        for cause in [
            "the circuit breaker's probe failed with KeyError",
            "10 failures in a row opened the circuit breaker, and the last error was KeyError",
        ] {
            let pause: Pause = serde_json::from_value(json!({"until": 1, "cause": cause})).unwrap();
            assert_eq!(pause.kind, PauseKind::Breaker, "{cause}");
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
