//! Which lane gets a slot, and which tasks are not worth holding.

use std::time::Duration;

use futures_util::FutureExt;

use super::bench::{Answer, Bench, EPOCH, FIRST, SECOND, THROTTLED, failed, told_to_wait};
use crate::admission::starts::Step;
use crate::admission::{Outcome, Reason, Refusal};
use crate::lease::{CallSeq, Digest, Pause, Standing};

#[test]
fn lanes_take_turns_and_a_new_one_joins_the_back() {
    let mut bench = Bench::with_groups(&[]);
    let mut tasks = Vec::from(["a", "a", "a", "b", "b"].map(|group| bench.enqueue(group)));
    let mut order = [(); 3].map(|()| bench.grant(&tasks)).concat();
    tasks.push(bench.enqueue("c"));
    order.extend([(); 3].map(|()| bench.grant(&tasks)).concat());
    assert_eq!(order, [0, 3, 1, 4, 2, 5]);
}

#[test]
fn all_failing_groups_together_get_every_other_turn() {
    let mut bench = Bench::with_groups(&[]);
    let failing = ["a", "b", "c", "d"];
    failing.iter().for_each(|group| _ = bench.run_for(group, &failed()));
    let tasks = [failing.map(|group| bench.enqueue(group)).to_vec(), bench.enqueue_many("sound", 2)].concat();
    let order = [(); 6].map(|()| bench.grant(&tasks)).concat();
    assert_eq!(order, [0, 4, 1, 5, 2, 3]);
}

#[test]
fn a_lane_at_its_groups_limit_is_passed_over() {
    let mut bench = Bench::with_groups(&[("GROUP_CONCURRENCY", "1"), ("CONCURRENCY", "2")]);
    let running = bench.start_for("a");
    let tasks = ["a", "b", "c"].map(|group| bench.enqueue(group));
    assert_eq!([bench.grant(&tasks), bench.grant(&tasks)], [vec![1], vec![]]);
    bench.end(running, &Outcome::Succeeded);
    assert_eq!(bench.grant(&tasks), [0]);
}

#[test]
fn a_lane_gets_its_slot_just_before_its_groups_rate_allows_the_start() {
    let mut bench = Bench::with_groups(&[("GROUP_TASKS_PER_SECOND", "0.2")]);
    bench.start_for("a");
    let second = bench.enqueue("a");
    assert_eq!(bench.in_millis(bench.core.next_grant_at(FIRST, bench.now)), Some(4_990));
    bench.pass(4_995);
    assert_eq!(bench.grant(&[second]), [0]);
    assert_eq!(bench.ask(second), Answer::Wait(Some(6)));
    let latest = bench.now.instant + Duration::from_millis(4);
    assert_eq!(bench.ask_until(second, Some(latest)), Answer::Refused(Refusal::GroupBlocked));
}

#[test]
fn a_ready_task_whose_group_is_paused_holds_up_no_other() {
    let mut bench = Bench::with_groups(&[]);
    let (first, second) = (bench.start_for("a"), bench.enqueue("a"));
    bench.grant(&[]);
    bench.end(first, &told_to_wait(1));
    assert_eq!(bench.ask(second), Answer::Refused(Refusal::GroupBlocked));
}

#[test]
fn a_batch_gets_its_slots_together_once_it_is_full_or_due() {
    let mut bench = Bench::with_groups(&[("BATCH_SIZE", "3"), ("CONCURRENCY", "5")]);
    let tasks = ["a", "b", "a", "b", "a", "a", "b"].map(|group| bench.enqueue(group));
    assert_eq!([bench.grant(&tasks), bench.grant(&tasks)], [vec![0, 2, 4], vec![]]);
    [2, 4].iter().for_each(|index| bench.core.mark_ready(tasks[*index], 10, bench.now));
    assert_eq!(bench.ask(tasks[2]), Answer::Wait(Some(1_000)), "one is still preparing");
    assert_eq!([bench.ask(tasks[0]), bench.ask(tasks[2])], [Answer::Wait(None), Answer::Start(3)]);
    [0, 2, 4].iter().for_each(|index| _ = bench.end(tasks[*index], &Outcome::Succeeded));
    assert_eq!([bench.grant(&tasks), bench.grant(&tasks)], [vec![1, 3, 6], vec![]]);
    bench.pass(1_000);
    assert_eq!(bench.grant(&tasks), [5]);
}

#[test]
fn it_holds_what_each_limit_lets_start_within_a_minute() {
    let units = [("UNITS_PER_MINUTE", "500"), ("UNITS_KEY", "/units")];
    let named = [("LIMITS", r#"{"api": {"concurrency": 4}}"#), ("LIMIT", "api")];
    let cases: [(&[(&str, &str)], usize); 8] = [
        (&[("CONCURRENCY", "1000")], 500),
        (&[("CONCURRENCY", "3")], 18),
        (&[("GROUP_CONCURRENCY", "1")], 6),
        (&[("TASKS_PER_SECOND", "2")], 121),
        (&[("GROUP_TASKS_PER_SECOND", "0.5")], 31),
        (&[("GROUP_TASKS_PER_SECOND", "0.01")], 0),
        (&units, 51),
        (&named, 24),
    ];
    for (settings, expected) in cases {
        let mut bench = Bench::with_groups(settings);
        let first = bench.start_for("a");
        bench.pass(10_000);
        bench.core.finish(first, &Outcome::Succeeded, Some(10.0), bench.now);
        bench.core.leave(first, bench.now);
        let tasks = bench.enqueue_many("a", 510);
        assert_eq!(bench.queued(&tasks), expected, "{settings:?}");
        assert_eq!(bench.refusal(tasks[expected]), Some(Refusal::LaneFull), "{settings:?}");
    }
}

#[test]
fn until_a_call_has_ended_it_goes_by_how_long_the_calls_have_run() {
    let mut bench = Bench::with_groups(&[("CONCURRENCY", "1")]);
    bench.start_for("a");
    let tasks = bench.enqueue_many("a", 100);
    for (time, expected) in [(0, 100), (2_000, 30), (18_000, 3)] {
        bench.pass(time);
        assert_eq!(bench.queued(&tasks), expected);
    }
}

#[test]
fn the_longest_lane_makes_room_and_each_of_a_few_keeps_a_task() {
    let mut bench = Bench::with_groups(&[("TASKS_PER_SECOND", "0.1")]);
    let large = bench.enqueue_many("large", 20);
    assert_eq!(bench.queued(&large), 7);
    let small = Vec::from_iter((0..40).map(|group| bench.enqueue(&group.to_string())));
    assert_eq!((bench.queued(&large), bench.queued(&small[..31]), bench.queued(&small[31..])), (1, 31, 0));
}

#[test]
fn the_lane_with_the_most_bytes_makes_room_for_bytes() {
    let mut bench = Bench::with_groups(&[]);
    let small = bench.enqueue_many("small", 50);
    let large = Vec::from_iter((0..40).map(|_| bench.arrive(FIRST, None, Some("large"), 1 << 18).0));
    assert_eq!((bench.queued(&small), bench.queued(&large)), (50, 31));
}

#[test]
fn a_task_that_has_waited_for_a_minute_is_refused() {
    let mut bench = Bench::with_groups(&[("CONCURRENCY", "1")]);
    bench.start_for("a");
    let task = bench.enqueue("b");
    bench.pass(60_000);
    assert_eq!(bench.refusal(task), None);
    let again = bench.core.requeue_surplus(FIRST, true, bench.now);
    assert_eq!(bench.in_millis(again), Some(1));
    bench.pass(1);
    assert_eq!(bench.refusal(task), Some(Refusal::NoStartInTime));
}

#[test]
fn queued_tasks_are_refused_for_what_will_last() {
    fn pause(bench: &mut Bench, group: Option<&str>, length: u64) {
        let pause = Some(Pause::by_operator(Some(EPOCH + length)));
        bench.command(&bench.stored(), |item, now| item.edit(group, now, |it| it.operator.pause = pause));
    }
    fn open_jobs(bench: &mut Bench, groups: &[&str]) {
        let jobs = groups.iter().zip(0..).map(|(group, tie)| (CallSeq::new(EPOCH, tie), Some(Digest::of(group))));
        bench.core.set_open_jobs(FIRST, &jobs.collect(), bench.now);
    }
    type Change = fn(&mut Bench);
    let cases: [(Change, Option<Refusal>); 9] = [
        (|bench| pause(bench, None, 10_000), None),
        (|bench| pause(bench, None, 10_001), Some(Refusal::Paused)),
        (|bench| pause(bench, Some("a"), 59_000), None),
        (|bench| pause(bench, Some("a"), 60_001), Some(Refusal::GroupPaused)),
        (|bench| open_jobs(bench, &["b"]), None),
        (|bench| open_jobs(bench, &["a"]), Some(Refusal::OpenJobs)),
        (|bench| open_jobs(bench, &["b", "c"]), Some(Refusal::OpenJobs)),
        (|bench| bench.core.set_standing(FIRST.into(), Standing::NotHolder), Some(Refusal::LeaseLost)),
        (|bench| _ = bench.core.requeue_surplus(FIRST, false, bench.now), Some(Refusal::NoStartInTime)),
    ];
    for (number, (change, expected)) in cases.into_iter().enumerate() {
        let mut bench = Bench::with_groups(&[("CONCURRENCY", "2"), ("GROUP_CONCURRENCY", "1")]);
        bench.pass(0);
        let task = bench.enqueue("a");
        change(&mut bench);
        bench.pass(0);
        assert_eq!(bench.refusal(task), expected, "case {number}");
    }
}

#[test]
fn claims_that_no_start_makes_up_for_are_spaced() {
    let mut bench = Bench::with_groups(&[]);
    let wait = |bench: &Bench| bench.core.check_poll(FIRST, bench.now).err().and_then(|it| bench.in_millis(it.until));
    bench.core.open_poll(FIRST, bench.now.instant);
    bench.core.open_poll(FIRST, bench.now.instant);
    assert_eq!(wait(&bench), Some(22));
    bench.start_for("a");
    assert_eq!(wait(&bench), Some(11));
}

#[test]
fn claiming_stops_once_enough_sound_lanes_wait_for_the_activity() {
    let mut bench = Bench::with_groups(&[("CONCURRENCY", "1")]);
    bench.run_for("failing", &failed());
    bench.start_for("running");
    (0..31).for_each(|group| _ = bench.enqueue(&group.to_string()));
    bench.enqueue("failing");
    assert_eq!(bench.why_no_poll(FIRST), None);
    bench.enqueue("one more");
    assert_eq!(bench.why_no_poll(FIRST), Some(Reason::Concurrency));
}

#[test]
fn under_a_rate_claiming_goes_on_to_fill_batches_and_each_miss_slows_it() {
    let mut bench = Bench::with_groups(&[("TASKS_PER_SECOND", "1"), ("BATCH_SIZE", "20")]);
    (0..61).for_each(|group| _ = bench.enqueue(&group.to_string()));
    let hit = bench.enqueue("7");
    assert_eq!((bench.refusal(hit), bench.why_no_poll(FIRST)), (None, None));
    let miss = bench.enqueue("one too many");
    assert_eq!(bench.refusal(miss), Some(Refusal::LaneFull));
    assert_eq!(bench.in_millis(bench.core.check_poll(FIRST, bench.now).unwrap_err().until), Some(333));
}

#[test]
fn nothing_is_claimed_long_before_the_activitys_next_start() {
    let mut bench = Bench::with_groups(&[("TASKS_PER_SECOND", "0.01")]);
    bench.run_for("a", &Outcome::Succeeded);
    bench.pass(54_998);
    assert_eq!(bench.why_no_poll(FIRST), Some(Reason::Rate));
    bench.pass(1);
    assert_eq!(bench.why_no_poll(FIRST), None);
}

#[test]
fn without_requeue_a_poll_opens_only_if_every_group_could_take_its_task() {
    let mut bench = Bench::with_groups(&[("REQUEUE", "false"), ("GROUP_CONCURRENCY", "2")]);
    let running = bench.enqueue("a");
    assert_eq!((bench.ask(running), bench.why_no_poll(FIRST)), (Answer::Start(1), None));
    bench.core.open_poll(FIRST, bench.now.instant);
    assert_eq!(bench.why_no_poll(FIRST), Some(Reason::Group));
    bench.end(running, &Outcome::Succeeded);
    assert_eq!(bench.why_no_poll(FIRST), None);
    bench.core.open_poll(FIRST, bench.now.instant);
    assert_eq!(bench.why_no_poll(FIRST), Some(Reason::Group), "both may be of a group that is not known yet");
}

#[test]
fn nothing_is_claimed_for_a_start_that_would_come_long_after_the_last_poll() {
    for (last_poll_in, expected) in [(10, Some(Reason::Rate)), (16, None)] {
        let mut bench = Bench::with_groups(&[("TASKS_PER_SECOND", "0.05")]);
        bench.run_for("a", &Outcome::Succeeded);
        let last_poll = bench.now.instant + Duration::from_secs(last_poll_in);
        bench.core.set_budget(FIRST, bench.core.budget(FIRST).with_shared_last_poll(Some(last_poll)));
        assert_eq!(bench.why_no_poll(FIRST), expected, "{last_poll_in}");
    }
}

#[test]
fn only_the_activities_that_are_claiming_share_the_quota() {
    for (other_is_claiming, expected) in [(false, 0), (true, 11)] {
        let mut bench = Bench::new(2, &[("GROUP_KEY", "/tenant"), ("REQUEUE", "true")]);
        bench.pass(5_000);
        if other_is_claiming {
            bench.core.open_poll(SECOND, bench.now.instant);
        }
        (0..2).for_each(|_| bench.core.open_poll(FIRST, bench.now.instant));
        let next_claim = bench.queue().claim_quota.next_claim;
        assert_eq!(bench.in_millis(Some(next_claim)), Some(11 + expected), "{other_is_claiming}");
    }
}

#[test]
fn claiming_stops_at_half_the_room_if_most_tasks_have_a_lane_of_their_own() {
    for (tasks_each, expected) in [(1, Some(Reason::NoRoom)), (2, None)] {
        let mut bench = Bench::with_groups(&[]);
        // So many calls lately that the count of lanes alone would not stop it.
        (0..400).for_each(|_| _ = bench.run_for("fast", &Outcome::Succeeded));
        (0..260).for_each(|task| _ = bench.enqueue(&(task / tasks_each).to_string()));
        assert_eq!(bench.why_no_poll(FIRST), expected, "{tasks_each}");
    }
}

#[test]
fn a_task_that_waits_for_its_slot_is_woken_when_it_gets_one() {
    let mut bench = Bench::with_groups(&[]);
    let task = bench.enqueue("a");
    let Step::Wait { notify, .. } = bench.core.ask_for_slot(task) else { panic!("it should wait") };
    assert_eq!(notify.notified().now_or_never(), None);
    bench.grant(&[]);
    assert_eq!(notify.notified().now_or_never(), Some(()));
}

#[test]
fn without_requeue_open_polls_count_against_each_groups_rate_and_probes() {
    let mut limited = Bench::with_groups(&[("REQUEUE", "false"), ("GROUP_TASKS_PER_SECOND", "1")]);
    let mut probing = Bench::with_groups(&[("REQUEUE", "false"), ("BREAKER_FAILURES", "2")]);
    for _ in 0..2 {
        let task = probing.enqueue("a");
        probing.ask(task);
        probing.end(task, &failed());
    }
    probing.pass(5_000);
    for bench in [&mut limited, &mut probing] {
        assert_eq!(bench.why_no_poll(FIRST), None);
        bench.core.open_poll(FIRST, bench.now.instant);
        assert_eq!(bench.why_no_poll(FIRST), Some(Reason::Group));
    }
}

#[test]
fn a_groups_learned_rate_grows_with_the_calls_that_it_has_delayed() {
    let mut bench = Bench::with_groups(&[]);
    bench.run_for("a", &THROTTLED);
    let learned = bench.state_of("a").learned_rate();
    // The first shows that the API accepts calls at all.
    for _ in 0..2 {
        bench.pass(2_000);
        bench.run_for("a", &Outcome::Succeeded);
    }
    assert!(bench.state_of("a").learned_rate() > learned);
}
