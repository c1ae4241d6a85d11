//! The lease's rules, played against an item in memory.

use super::*;

fn polling() -> Needs {
    Needs { wants_polls: true, ..Needs::default() }
}

fn invocation(owner: &str, began: Millis, is_wake_up: bool) -> Lease {
    let tenure = Tenure::Invocation { last_poll: began + 200_000, deadline: began + 300_000, is_wake_up };
    Lease::new(Terms {
        owner: owner.to_owned(),
        tenure,
        slots: 3,
        start_interval: 200,
        after_receipt: 35_000,
        running_inputs: [].into(),
    })
}

/// The table's two items.
#[derive(Default)]
struct Stored {
    item: Item,
    wake_ups: u64,
}

/// What the table does with a request. False if a write came second.
fn serve(request: &Request, stored: &mut Stored) -> bool {
    match request {
        Request::Write(item) if item.revision != stored.item.revision => return false,
        Request::Write(item) => {
            stored.item = *item.clone();
            stored.item.revision += 1;
        }
        Request::CountWakeUp => stored.wake_ups += 1,
        Request::Read => {}
    }
    true
}

/// Makes every call that is due. Returns their number, and what the last one meant.
fn settle(lease: &mut Lease, stored: &mut Stored, now: Millis, needs: &Needs) -> (usize, News) {
    let mut calls = 0;
    let mut news = News::default();
    while let Step::Call(request) = lease.next(now, needs) {
        calls += 1;
        if serve(&request, stored) {
            news = lease.received(now, stored.item.clone(), Some(stored.wake_ups));
        }
    }
    (calls, news)
}

fn may_poll(lease: &Lease, now: Millis) -> bool {
    lease.covers_poll(now, 65_000)
}

fn slots_elsewhere(lease: &Lease, now: Millis) -> usize {
    lease.others_finishing(now).filter_map(|claim| claim.slots).sum()
}

/// A holder that began at 0 and has last renewed at `now`.
fn held(now: Millis) -> (Lease, Stored) {
    let mut holder = invocation("holder", 0, false);
    let mut stored = Stored::default();
    assert!(settle(&mut holder, &mut stored, now, &polling()).0 == 2 && may_poll(&holder, now));
    (holder, stored)
}

#[test]
fn only_one_stands_by_and_only_near_the_last_poll_and_the_rest_make_one_call() {
    for (now, is_wake_up, stands_by) in
        [(134_000, false, false), (135_000, false, true), (194_000, true, false), (195_000, true, true)]
    {
        let (_, mut stored) = held(now);
        let [mut first, mut second] = ["first", "second"].map(|owner| invocation(owner, now, is_wake_up));
        assert_eq!(settle(&mut first, &mut stored, now, &polling()).0, 1 + usize::from(stands_by));
        assert_eq!(settle(&mut second, &mut stored, now, &polling()).0, 1);
        assert_eq!([first.is_turned_away(), second.is_turned_away(), may_poll(&first, now)], [!stands_by, true, false]);
    }
}

#[test]
fn a_successor_gets_the_free_slots_and_the_next_start_though_its_clock_is_ahead() {
    let (mut holder, mut stored) = held(200_000);
    let mut next = invocation("next", 200_000, false);
    settle(&mut holder, &mut stored, 200_000, &Needs { slots: 2, next_start: Some(200_150), ..Needs::default() });
    assert_eq!(settle(&mut next, &mut stored, 201_000, &polling()).1.first_start_in, Some(150));
    assert!(!may_poll(&holder, 200_000));
    assert_eq!([201_000, 302_000].map(|now| slots_elsewhere(&next, now)), [2, 0]);
}

#[test]
fn a_holder_that_stops_renewing_stops_polling_and_its_slots_outlast_its_right_to_poll() {
    let (holder, mut stored) = held(0);
    assert!(may_poll(&holder, 45_000) && !may_poll(&holder, 45_001));
    let mut next = invocation("next", 60_000, false);
    settle(&mut next, &mut stored, 111_999, &polling());
    assert!(!may_poll(&next, 111_999) && !next.is_turned_away());
    assert_eq!(settle(&mut next, &mut stored, 112_000, &polling()).1.first_start_in, Some(200));
    assert_eq!([146_999, 147_000].map(|now| slots_elsewhere(&next, now)), [3, 0]);
    assert_eq!(holder.work_ends(), Some(145_000));
}

#[test]
fn a_wake_up_that_comes_as_the_holder_closes_is_seen_as_it_frees_the_lease() {
    let (mut holder, mut stored) = held(0);
    settle(&mut invocation("woken", 100, true), &mut stored, 100, &polling());
    assert!(settle(&mut holder, &mut stored, 101, &Needs::default()).1.was_woken && stored.item.holder.is_none());
}

#[test]
fn a_write_that_frees_the_lease_and_arrives_late_cannot_free_it_under_an_open_poll() {
    let (mut holder, mut stored) = held(0);
    let Step::Call(late) = holder.next(1, &Needs::default()) else { panic!("no write") };
    assert_eq!(holder.next(2, &polling()), Step::Call(Request::Read));
    holder.received(2, stored.item.clone(), Some(stored.wake_ups));
    assert!(!may_poll(&holder, 2));
    assert!(settle(&mut holder, &mut stored, 3, &polling()).0 == 1 && may_poll(&holder, 3));
    assert!(!serve(&late, &mut stored));
}
