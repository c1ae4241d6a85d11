//! What passes between the core and the table.

use std::time::Duration;

use super::bench::{ACTIVITY, Answer, Bench, EPOCH, FIRST, GROUPS, THROTTLED, failed, no_credit, told_to_wait};
use crate::admission::lanes::Health;
use crate::admission::{EndedJob, JobsByGroup, Outcome, Reason, Refusal, Verdict, record_job_of_activity};
use crate::config::{Limits, Policy};
use crate::lease::{BackPressure, CallSeq, Digest, GroupKey, GroupSlots, Item, MOST_GROUP_STARTS, MOST_GROUPS, Pause};

const SLOW_GROUPS: &[(&str, &str)] = &[("GROUP_TASKS_PER_SECOND", "0.1")];

impl Bench {
    /// Another invocation finds a job ended, and this worker then reads the item.
    fn end_job(
        &mut self,
        seq: CallSeq,
        input: Option<&str>,
        group: Option<&str>,
        outcome: &Outcome,
    ) -> (Verdict, bool) {
        let (spec, group, now) = (self.queue().spec.clone(), group.map(GroupKey::of), self.now);
        let job = EndedJob { seq, input: input.map(Digest::of), group: group.as_ref(), outcome };
        let open_jobs = JobsByGroup::from([(seq, job.group.map(|key| key.digest))]);
        let mut result = (Verdict::AsItIs, None);
        self.command(&self.stored(), |item, _| {
            result = record_job_of_activity(item, &spec, &Policy::new(&spec, None), &open_jobs, &job, now);
        });
        (result.0, result.1.is_some())
    }

    fn end_new_job(&mut self, group: Option<&str>, outcome: &Outcome) -> Verdict {
        self.pass(1);
        self.end_job(CallSeq::new(self.now.wall, 0), None, group, outcome).0
    }

    /// The next invocation, with what this one leaves in the table.
    fn successor(&self, settings: &[(&str, &str)]) -> Self {
        let mut item = Item { back_pressure: self.stored(), ..Item::default() };
        item.set_group_starts(&self.core.needs(ACTIVITY, false, self.now).group_starts.unwrap());
        let item = Item::read(item.next_revision()).unwrap();
        let mut next = Self::at(self.now, 1, &[GROUPS, settings].concat());
        // So that its tasks have other inputs.
        next.queue().received = self.core.queue(FIRST).received;
        next.core.merge(ACTIVITY, &BackPressure::default(), &item.back_pressure, next.now);
        next.core.apply_lease_to_groups(FIRST, Some(&item), GroupSlots::default(), next.now);
        next
    }
}

#[test]
fn jobs_and_tasks_open_the_same_breaker_and_a_job_counts_once() {
    let mut bench = Bench::new(1, &[("BREAKER_FAILURES", "2")]);
    let is_news = [(); 2].map(|()| bench.end_job(CallSeq::new(EPOCH, 0), None, None, &failed()).1);
    assert_eq!((is_news, bench.pause()), ([true, false], None));
    bench.pass(1);
    bench.run(None, &failed());
    assert_eq!(bench.pause(), Some(5_000));
}

#[test]
fn a_job_whose_input_was_throttled_before_pauses_nothing() {
    let mut bench = Bench::new(1, &[("REQUEUE", "true")]);
    for expected in [Some(60_000), None] {
        bench.pass(60_000);
        bench.end_job(CallSeq::new(bench.now.wall, 0), Some("large"), None, &THROTTLED);
        assert_eq!(bench.pause(), expected);
    }
}

#[test]
fn the_start_of_a_job_does_not_show_that_the_account_has_credit_again() {
    let mut bench = Bench::new(1, &[("REQUEUE", "true"), ("BREAKER_FAILURES", "0")]);
    (0..10).for_each(|_| assert_eq!(bench.end_new_job(None, &no_credit()), Verdict::Requeue));
    bench.pass(5_000);
    bench.run(None, &Outcome::JobStarted);
    bench.pass(1);
    assert!(bench.state().is_breaker_open());
    bench.end_new_job(None, &Outcome::Succeeded);
    assert!(!bench.state().is_breaker_open());
}

#[test]
fn a_groups_jobs_open_its_own_breaker() {
    let mut bench = Bench::with_groups(&[]);
    (0..10).for_each(|_| _ = bench.end_new_job(Some("a"), &failed()));
    assert_eq!((bench.state_of("a").is_breaker_open(), bench.state().is_breaker_open()), (true, false));
}

#[test]
fn resume_ends_what_the_worker_has_not_stored_yet() {
    for (group, other_is_paused) in [(Some("a"), true), (None, false)] {
        let mut bench = Bench::with_groups(&[]);
        let base = bench.stored();
        for group in ["a", "b"] {
            bench.run_for(group, &told_to_wait(3_600));
        }
        bench.command(&base, |item, now| item.resume(group, now));
        let now = bench.now.wall;
        assert_eq!(["a", "b"].map(|it| bench.state_of(it).pause_at(now).is_some()), [false, other_is_paused]);
        assert_eq!(bench.queue().groups.failing().count(), usize::from(other_is_paused));
        assert!(bench.stored().inputs.each.values().all(|input| input.until() <= now));
    }
}

#[test]
fn a_resume_that_an_earlier_holder_has_seen_ends_nothing_again() {
    let mut bench = Bench::with_groups(&[]);
    bench.command(&bench.stored(), |item, now| item.resume(None, now));
    bench.command(&bench.stored(), |item, now| item.resume(Some("a"), now));
    bench.run_for("a", &told_to_wait(3_600));
    let mut next = bench.successor(&[]);
    let (_, refusal) = next.arrive(FIRST, Some("another input"), Some("a"), 10);
    assert_eq!(refusal, Some(Refusal::GroupPaused));
    assert_eq!(next.stored().inputs, bench.stored().inputs);
}

#[test]
fn an_operators_orders_for_a_group_apply_at_once_and_outlast_what_it_learns() {
    let mut bench = Bench::with_groups(&[]);
    let (base, running) = (bench.stored(), bench.start_for("a"));
    let one_slot = Limits { concurrency: Some(1), ..Limits::default() };
    bench.command(&base, |item, now| item.edit(Some("a"), now, |it| it.operator.overrides.set(one_slot, None, now)));
    let second = bench.enqueue("a");
    assert_eq!(bench.grant(&[second]), [0; 0]);
    bench.end(running, &failed());
    bench.pass(86_400_000);
    assert_eq!(bench.stored().groups.each[&Digest::of("a")].state.operator.overrides.at(bench.now.wall), one_slot);
}

#[test]
fn failing_groups_that_the_table_has_no_room_for_are_no_news_to_a_successor() {
    let mut bench = Bench::with_groups(&[]);
    bench.command(&bench.stored(), |item, now| {
        item.edit(Some("paused"), now, |it| it.operator.pause = Some(Pause::by_operator(Some(now + 60_000))));
    });
    for group in 0..MOST_GROUPS + 199 {
        bench.run_for(&group.to_string(), &failed());
        bench.run_for("healthy", &Outcome::Succeeded);
    }
    let stored = bench.stored().groups;
    assert_eq!((stored.each.len(), stored.more_failing.len()), (MOST_GROUPS, 200));
    assert!(stored.each.contains_key(&Digest::of("paused")));
    let mut next = bench.successor(&[]);
    (0..200).for_each(|group| _ = next.run_for(&group.to_string(), &failed()));
    assert!(!next.state().is_breaker_open());
}

#[test]
fn a_successor_keeps_to_each_groups_rate_and_past_the_most_groups_none_starts() {
    let settings = &[("GROUP_TASKS_PER_SECOND", "0.001")];
    let mut bench = Bench::with_groups(settings);
    (0..MOST_GROUP_STARTS).for_each(|group| _ = bench.run_for(&group.to_string(), &Outcome::Succeeded));
    let mut next = bench.successor(settings);
    let tasks = ["0", "4999", "one more"].map(|group| next.enqueue(group));
    let refusals = [Refusal::LaneFull, Refusal::LaneFull, Refusal::TooManyGroups];
    assert_eq!(tasks.map(|task| next.refusal(task)), refusals.map(Some));
    assert_eq!(next.core.needs(ACTIVITY, true, next.now).blocked.unwrap().reason, "too_many_groups");
    next.pass(1_003_000);
    next.start_for("one more");
}

#[test]
fn a_start_that_is_stored_in_short_is_kept_for_an_operators_slower_rate() {
    let (mut bench, mut item) = (Bench::with_groups(SLOW_GROUPS), Item::default());
    let slower = Limits { tasks_per_second: Some(0.001), ..Limits::default() };
    bench.command(&bench.stored(), |item, now| {
        item.edit(Some("a"), now, |it| it.operator.overrides.set(slower, None, now))
    });
    item.set_group_starts(&[(Digest::from_short(Digest::of("a").short()), EPOCH)]);
    bench.core.apply_lease_to_groups(FIRST, Some(&item), GroupSlots::default(), bench.now);
    bench.pass(100_000);
    let task = bench.enqueue("a");
    assert_eq!(bench.refusal(task), Some(Refusal::LaneFull));
}

#[test]
fn a_successor_knows_the_last_few_groups_that_succeeded() {
    let mut bench = Bench::with_groups(&[]);
    (0..65).chain([1]).for_each(|group| _ = bench.run_for(&group.to_string(), &Outcome::Succeeded));
    let mut next = bench.successor(&[]);
    let healths = ["0", "1", "2"].map(|group| {
        next.enqueue(group);
        next.queue().groups.health(Digest::of(group))
    });
    assert_eq!(healths, [Health::Unknown, Health::Sound, Health::Sound]);
}

#[test]
fn throttles_show_a_shared_limit_also_if_each_comes_in_another_invocation() {
    let mut bench = Bench::with_groups(&[]);
    for group in 0..10 {
        bench = bench.successor(&[]);
        assert_eq!(bench.core.learned_rate(FIRST), None);
        bench.run_for(&group.to_string(), &THROTTLED);
    }
    assert!(bench.core.learned_rate(FIRST).is_some());
}

#[test]
fn a_successor_allows_for_the_clocks_and_for_slots_that_are_still_in_use() {
    let mut bench = Bench::with_groups(SLOW_GROUPS);
    bench.start_for("a");
    bench.pass(5_000);
    let needs = bench.core.needs(ACTIVITY, false, bench.now);
    assert_eq!((needs.slots, needs.is_claiming), (1, false));
    let mut next = bench.successor(&[SLOW_GROUPS[0], ("GROUP_CONCURRENCY", "1")]);
    let task = next.enqueue("a");
    assert_eq!(next.in_millis(next.core.next_grant_at(FIRST, next.now)), Some(6_990));
    next.pass(7_000);
    for (known, expected) in [(needs.group_slots.unwrap(), vec![]), ([].into(), vec![0])] {
        next.core.apply_lease_to_groups(FIRST, Some(&Item::default()), GroupSlots { known, unknown: 0 }, next.now);
        assert_eq!(next.grant(&[task]), expected);
    }
    assert_eq!(next.ask(task), Answer::Start(1));
}

#[test]
fn without_requeue_a_successor_polls_only_once_every_groups_gap_is_over() {
    let mut bench = Bench::with_groups(SLOW_GROUPS);
    bench.run_for("a", &Outcome::Succeeded);
    bench.pass(4_999);
    let next = bench.successor(&[SLOW_GROUPS[0], ("REQUEUE", "false")]);
    let blocked = next.core.check_poll(FIRST, next.now).unwrap_err();
    assert_eq!((blocked.reason, next.in_millis(blocked.until)), (Reason::Group, Some(7_000)));
}

#[test]
fn a_holder_that_had_to_free_the_lease_twice_leaves_its_groups_true_last_starts() {
    let (mut bench, mut item) = (Bench::with_groups(SLOW_GROUPS), Item::default());
    item.set_group_starts(&[(Digest::of("a"), EPOCH - 60_000)]);
    bench.core.apply_lease_to_groups(FIRST, Some(&item), GroupSlots::default(), bench.now);
    bench.start_for("a");
    // Its write comes second, so the next read still names it.
    bench.core.apply_lease_to_groups(FIRST, None, GroupSlots::default(), bench.now);
    bench.core.apply_lease_to_groups(FIRST, Some(&item), GroupSlots::default(), bench.now);
    assert_eq!(bench.core.needs(ACTIVITY, false, bench.now).group_starts, Some(vec![(Digest::of("a"), EPOCH)]));
}

#[test]
fn a_queued_task_needs_the_lease_and_a_claim_but_no_slot() {
    let mut bench = Bench::with_groups(&[]);
    bench.enqueue_many("a", 5);
    let needs = bench.core.needs(ACTIVITY, false, bench.now);
    assert_eq!((needs.is_claiming, needs.slots), (true, 1));
}

#[test]
fn a_successor_waits_for_the_gap_after_the_last_holders_start() {
    let mut bench = Bench::new(1, &[("TASKS_PER_SECOND", "4")]);
    bench.core.start_nothing_before(ACTIVITY, bench.now.instant + Duration::from_millis(200));
    let task = bench.claim(FIRST, None);
    assert_eq!(bench.ask(task), Answer::Wait(Some(200)));
}

#[test]
fn after_the_death_of_a_holder_the_next_round_is_of_one_probe() {
    let mut bench = Bench::with_groups(&[]);
    (0..10).for_each(|group| _ = bench.run_for(&group.to_string(), &failed()));
    assert_eq!(bench.state().backoff.round_size(), 10);
    bench.core.record_death_of_holder(ACTIVITY);
    assert_eq!(bench.state().backoff.round_size(), 1);
}

#[test]
fn a_last_poll_that_cannot_be_ended_keeps_its_own_lease_but_not_that_of_its_named_limit() {
    let limits = ("LIMITS", r#"{"api": {"concurrency": 9}}"#);
    let mut bench = Bench::new(1, &[limits, ("LIMIT", "api"), ("REQUEUE", "true"), ("POLL_MODE", "wait")]);
    bench.core.open_poll(FIRST, bench.now.instant);
    let needs = |bench: &Bench| {
        let needs = bench.scopes.iter().map(|scope| bench.core.needs(*scope, false, bench.now));
        Vec::from_iter(needs.map(|needs| (needs.is_claiming, needs.has_last_polls)))
    };
    assert_eq!(needs(&bench), [(true, false), (true, false)]);
    bench.queue().max_tasks = 0;
    assert_eq!(needs(&bench), [(true, false), (false, true)]);
}

#[test]
fn a_counted_job_is_remembered_while_it_is_in_the_index_or_newer_than_all_there() {
    let mut bench = Bench::new(1, &[("BREAKER_FAILURES", "10")]);
    let [gone, listed, ending, newer] = [1, 2, 3, 4].map(|tie| CallSeq::new(EPOCH, tie));
    let limiter = &mut bench.queue().limiter;
    limiter.state.breaker.counted_jobs = vec![gone, listed, newer];
    limiter.open_jobs = [listed, ending].into();
    assert!(limiter.note_end_of_job(&failed(), ending));
    assert_eq!(limiter.state.breaker.counted_jobs, [listed, newer, ending]);
}

#[test]
#[cfg(feature = "main")]
fn an_operator_can_give_orders_to_as_many_groups_as_are_stored() {
    let mut item = BackPressure::default();
    let has_room = |item: &BackPressure, group| item.groups.has_room_for(Digest::of(group), EPOCH);
    for group in 0..MOST_GROUPS {
        assert!(has_room(&item, "another"));
        item.edit(Some(&group.to_string()), EPOCH, |it| it.operator.pause = Some(Pause::by_operator(None)));
    }
    assert_eq!([has_room(&item, "another"), has_room(&item, "7")], [false, true]);
}
