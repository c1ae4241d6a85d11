//! One worker's side of one activity's lease. Pure: the caller brings the time, and makes the calls.
//!
//! The worker reads the item, works out what it should be, and writes that on the condition that
//! nobody wrote in between. It may poll only after such a write was confirmed, and no longer once
//! it has sent one that frees the lease. So a lost reply or a late request can't give two holders.

use super::item::Claim;
use super::{BackPressure, Item, Millis};

/// How far two machines' clocks may be apart. A claim lasts this much longer than its work.
const CLOCK_MARGIN: Millis = 2_000;
/// A tick stands by if the holder's last poll is this close. With a tick a minute, one always is.
pub(crate) const STANDBY_WINDOW: Millis = 65_000;
/// Wake-ups come often, so they wait only briefly.
const WAKE_UP_STANDBY_WINDOW: Millis = 5_000;
/// Between reads, while waiting for the lease or for a slot.
const QUICK_LOOK: Millis = 500;
const SPARE_LOOK: Millis = 1_000;
/// Between a holder's reads, which is how it learns of a pause.
const HOLDER_LOOK: Millis = 4_000;
const RENEWAL_INTERVAL: Millis = 20_000;

#[derive(Clone, Copy)]
pub(crate) enum Term {
    /// An invocation ends by its deadline whatever happens, so its lease needs no renewal.
    Invocation { last_poll: Millis, deadline: Millis },
    /// A long-running worker takes the lease for this long at a time.
    Renewed(Millis),
}

pub(crate) struct Applicant {
    /// No other invocation or process has the same.
    pub(crate) owner: String,
    pub(crate) term: Term,
    pub(crate) is_wake_up: bool,
    /// Between two starts, under a rate limit.
    pub(crate) start_interval: Millis,
}

/// Where the drain stands.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    /// It would poll, now or later.
    pub(crate) wants_polls: bool,
    /// It has polls open, or tasks whose start is not yet booked.
    pub(crate) is_claiming: bool,
    pub(crate) in_hand: usize,
    pub(crate) next_start: Millis,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Request {
    Read,
    CountWakeUp,
    Write(Box<Item>),
}

/// What a reply means for the drain.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct News {
    /// The lease was taken just now, and the rate allows the first start after this long.
    pub(crate) first_start_in: Option<Millis>,
    /// A wake-up was turned away, and counts on this worker to listen.
    pub(crate) was_woken: bool,
}

pub(crate) struct Lease {
    pub(crate) applicant: Applicant,
    /// As last seen.
    item: Item,
    /// Whether `item` is worth writing on.
    is_current: bool,
    is_holder: bool,
    /// Another worker polls, and this one will not wait for it.
    is_turned_away: bool,
    /// A write of this worker's may have put a claim in the item.
    has_written: bool,
    /// This worker's tasks must have ended by then.
    work_ends: Option<Millis>,
    wake_ups_seen: Option<u64>,
    last_request: Option<Millis>,
    has_counted_wake_up: bool,
}

impl Lease {
    pub(crate) fn new(applicant: Applicant) -> Self {
        Self {
            has_counted_wake_up: !applicant.is_wake_up,
            applicant,
            item: Item::default(),
            is_current: false,
            is_holder: false,
            is_turned_away: false,
            has_written: false,
            work_ends: None,
            wake_ups_seen: None,
            last_request: None,
        }
    }

    pub(crate) fn is_holder(&self) -> bool {
        self.is_holder
    }

    pub(crate) fn is_turned_away(&self) -> bool {
        self.is_turned_away
    }

    pub(crate) fn is_current(&self) -> bool {
        self.is_current
    }

    pub(crate) fn work_ends(&self) -> Option<Millis> {
        self.work_ends
    }

    /// The slots that earlier holders still use.
    pub(crate) fn slots_taken(&self, now: Millis) -> usize {
        self.item
            .finishing
            .iter()
            .filter(|claim| !self.is_mine(claim) && claim.expires > now)
            .filter_map(|it| it.slots)
            .sum()
    }

    fn is_mine(&self, claim: &Claim) -> bool {
        claim.owner == self.applicant.owner
    }

    /// The call to make now, or else when to ask again. One call is open at a time.
    pub(crate) fn next(
        &mut self,
        now: Millis,
        needs: Needs,
        pressure: &BackPressure,
    ) -> Result<Request, Option<Millis>> {
        let needs = Needs { wants_polls: needs.wants_polls && !self.is_turned_away, ..needs };
        let request = if !self.is_current {
            if !needs.wants_polls && !self.has_written {
                return Err(None);
            }
            if self.has_counted_wake_up { Request::Read } else { Request::CountWakeUp }
        } else if let Some(item) = self.change(now, needs, pressure) {
            self.is_holder &= item.holder.as_ref().is_some_and(|claim| self.is_mine(claim));
            self.has_written = true;
            Request::Write(Box::new(item))
        } else {
            let due = self.look_interval(now, needs).map(|interval| self.last_request.unwrap_or(0) + interval);
            if due.is_none_or(|due| due > now) {
                return Err(due);
            }
            Request::Read
        };
        (self.is_current, self.last_request) = (false, Some(now));
        Ok(request)
    }

    fn look_interval(&self, now: Millis, needs: Needs) -> Option<Millis> {
        let is_renewed = matches!(self.applicant.term, Term::Renewed(_));
        match (needs.wants_polls && !self.is_turned_away, self.is_holder) {
            (true, true) if self.slots_taken(now) == 0 => Some(HOLDER_LOOK),
            (true, false) if is_renewed => Some(SPARE_LOOK),
            (true, _) => Some(QUICK_LOOK),
            (false, _) => (is_renewed && (self.is_holder || needs.in_hand > 0)).then_some(HOLDER_LOOK),
        }
    }

    /// The item as it should be, if that calls for a write.
    fn change(&mut self, now: Millis, needs: Needs, pressure: &BackPressure) -> Option<Item> {
        let mut item = self.item.clone();
        let own_finishing = item.finishing.iter().find(|claim| self.is_mine(claim)).cloned();
        let own_holding = item.holder.take_if(|claim| self.is_mine(claim));
        item.standby.take_if(|claim| self.is_mine(claim));
        let expires = self.expiry(now, own_holding.as_ref().or(own_finishing.as_ref()));
        let claim = Claim { owner: self.applicant.owner.clone(), expires, last_poll: None, slots: None };

        let holds = (needs.wants_polls || (self.is_holder && needs.is_claiming)) && item.live_holder(now).is_none();
        if holds {
            let last_poll = self.last_poll();
            if let Some(dead) = item.holder.replace(Claim { last_poll, ..claim.clone() }) {
                // It never said when its last task started.
                item.next_start = item.next_start.max(dead.expires + self.applicant.start_interval);
                item.next_start_in = self.applicant.start_interval;
            }
            item.standby.take_if(|_| own_holding.is_none());
        } else if needs.wants_polls {
            self.stand_by_or_leave(now, &mut item, &claim);
        } else if own_holding.is_some() && needs.next_start > now {
            (item.next_start, item.next_start_in) = (needs.next_start, needs.next_start - now);
        }

        let finishing = (!holds && needs.in_hand > 0).then_some(Claim { slots: Some(needs.in_hand), ..claim });
        if finishing != own_finishing {
            item.finishing.retain(|claim| !self.is_mine(claim));
            item.finishing.extend(finishing);
        }
        // A mere count of failures is not worth a write of its own.
        item.back_pressure = BackPressure { failures: item.back_pressure.failures, ..pressure.clone() };
        if item == self.item && holds == self.is_holder {
            return None;
        }
        item.back_pressure.failures = pressure.failures;
        item.finishing.retain(|claim| claim.expires > now || self.is_mine(claim));
        Some(item)
    }

    fn stand_by_or_leave(&mut self, now: Millis, item: &mut Item, claim: &Claim) {
        // A long-running worker waits as a spare, which costs nothing and needs no entry.
        let Some(own_last_poll) = self.last_poll() else { return };
        let window = if self.applicant.is_wake_up { WAKE_UP_STANDBY_WINDOW } else { STANDBY_WINDOW };
        let theirs = item.holder.as_ref().and_then(|holder| holder.last_poll);
        let is_near = theirs.is_some_and(|last_poll| last_poll <= now + window && last_poll < own_last_poll);
        if is_near && item.standby.as_ref().is_none_or(|other| other.expires <= now) {
            item.standby = Some(Claim { expires: own_last_poll, ..claim.clone() });
        } else {
            self.is_turned_away = true;
        }
    }

    fn last_poll(&self) -> Option<Millis> {
        match self.applicant.term {
            Term::Invocation { last_poll, .. } => Some(last_poll),
            Term::Renewed(_) => None,
        }
    }

    fn expiry(&self, now: Millis, written: Option<&Claim>) -> Millis {
        match self.applicant.term {
            Term::Invocation { deadline, .. } => deadline + CLOCK_MARGIN,
            Term::Renewed(length) => {
                let renewed = now + length + CLOCK_MARGIN;
                // A renewal whose reply was lost must be made again before it can be relied on.
                let confirmed =
                    written.map(|claim| claim.expires).filter(|at| Some(at - CLOCK_MARGIN) == self.work_ends);
                confirmed.filter(|expires| expires + RENEWAL_INTERVAL > renewed).unwrap_or(renewed)
            }
        }
    }

    /// Takes the item that `request` came back with. After an error or a failed condition there is
    /// nothing to tell: the next request is a read.
    pub(crate) fn received(&mut self, now: Millis, request: &Request, item: Item, pressure: &mut BackPressure) -> News {
        let holding = item.holder.as_ref().filter(|claim| self.is_mine(claim));
        let mut news =
            News { was_woken: self.wake_ups_seen.is_some_and(|seen| seen != item.wake_ups), ..News::default() };
        let mut base = &self.item.back_pressure;
        if let Request::Write(written) = request {
            base = &written.back_pressure;
            let own = holding.or(item.finishing.iter().find(|claim| self.is_mine(claim)));
            self.work_ends = self.work_ends.max(own.map(|claim| claim.expires - CLOCK_MARGIN));
            if holding.is_some() && !self.is_holder {
                // Each bound is safe alone. The first helps if much time has passed, the second if little has.
                news.first_start_in =
                    Some((item.next_start + CLOCK_MARGIN).saturating_sub(now).min(item.next_start_in));
                self.is_holder = true;
            }
        }
        pressure.merge(base, &item.back_pressure);
        self.is_holder &= holding.is_some();
        self.wake_ups_seen = self.is_holder.then_some(item.wake_ups);
        (self.item, self.is_current, self.has_counted_wake_up) = (item, true, true);
        news
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLLING: Needs = Needs { wants_polls: true, is_claiming: false, in_hand: 0, next_start: 0 };

    fn invocation(owner: &str, began: Millis, is_wake_up: bool) -> Lease {
        let term = Term::Invocation { last_poll: began + 200_000, deadline: began + 300_000 };
        Lease::new(Applicant { owner: owner.to_owned(), term, is_wake_up, start_interval: 200 })
    }

    /// Makes every call that is due against `stored`. Returns their number, and the last one's news.
    fn settle(lease: &mut Lease, stored: &mut Item, now: Millis, needs: Needs) -> (usize, News) {
        let (mut calls, mut news, mut pressure) = (0, News::default(), BackPressure::default());
        while let Ok(request) = lease.next(now, needs, &pressure) {
            calls += 1;
            match &request {
                Request::Write(item) if item.revision != stored.revision => continue,
                Request::Write(item) => {
                    *stored = Item { revision: item.revision + 1, wake_ups: stored.wake_ups, ..*item.clone() }
                }
                Request::CountWakeUp => stored.wake_ups += 1,
                Request::Read => {}
            }
            news = lease.received(now, &request, stored.clone(), &mut pressure);
        }
        (calls, news)
    }

    fn held() -> (Lease, Item) {
        let (mut holder, mut stored) = (invocation("holder", 0, false), Item::default());
        assert!(settle(&mut holder, &mut stored, 0, POLLING).0 == 2 && holder.is_holder());
        (holder, stored)
    }

    #[test]
    fn only_one_stands_by_and_only_near_the_last_poll_and_the_rest_make_one_call() {
        for (now, is_wake_up, stands_by) in
            [(134_000, false, false), (135_000, false, true), (194_000, true, false), (195_000, true, true)]
        {
            let (_, mut stored) = held();
            let [mut first, mut second] = ["first", "second"].map(|owner| invocation(owner, now, is_wake_up));
            assert_eq!(settle(&mut first, &mut stored, now, POLLING).0, 1 + usize::from(stands_by));
            assert_eq!(settle(&mut second, &mut stored, now, POLLING).0, 1);
            assert_eq!([first.is_turned_away(), second.is_turned_away(), first.is_holder()], [!stands_by, true, false]);
        }
    }

    #[test]
    fn a_successor_gets_the_free_slots_and_the_next_start_though_its_clock_is_ahead() {
        let ((mut holder, mut stored), mut next) = (held(), invocation("next", 200_000, false));
        settle(&mut holder, &mut stored, 200_000, Needs { in_hand: 2, next_start: 200_150, ..Needs::default() });
        assert_eq!(settle(&mut next, &mut stored, 201_000, POLLING).1.first_start_in, Some(150));
        assert_eq!((holder.is_holder(), next.slots_taken(201_000), next.slots_taken(302_000)), (false, 2, 0));
    }

    #[test]
    fn a_dead_holders_lease_is_taken_only_after_its_deadline_and_the_margin() {
        let ((_, mut stored), mut next) = (held(), invocation("next", 290_000, false));
        settle(&mut next, &mut stored, 301_999, POLLING);
        assert!(!next.is_holder());
        assert_eq!(settle(&mut next, &mut stored, 302_000, POLLING).1.first_start_in, Some(200));
    }

    #[test]
    fn a_wake_up_that_comes_as_the_holder_closes_is_seen_in_the_reply_that_frees_the_lease() {
        let (mut holder, mut stored) = held();
        settle(&mut invocation("woken", 100, true), &mut stored, 100, POLLING);
        assert!(settle(&mut holder, &mut stored, 101, Needs::default()).1.was_woken && stored.holder.is_none());
    }

    #[test]
    fn after_a_lost_reply_the_lease_is_taken_again_before_any_poll() {
        let ((_, mut stored), mut again) = (held(), invocation("holder", 0, false));
        let mut pressure = BackPressure::default();
        let read = again.next(1, POLLING, &pressure).unwrap();
        again.received(1, &read, stored.clone(), &mut pressure);
        assert!(!again.is_holder());
        assert!(settle(&mut again, &mut stored, 1, POLLING).0 == 1 && again.is_holder());
    }
}
