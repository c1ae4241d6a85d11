//! Whether a group or the whole API is blamed, and who probes.

use std::ops::Range;

use super::bench::{Answer, Bench, FIRST, THROTTLED, failed, no_credit, told_to_wait};
use crate::admission::{Outcome, Reason, Verdict};
use crate::lease::PauseKind;

impl Bench {
    fn run_for_each(&mut self, groups: Range<usize>, outcome: &Outcome) {
        groups.for_each(|group| _ = self.run_for(&group.to_string(), outcome));
    }
}

#[test]
fn nine_broken_groups_get_their_own_breakers_and_their_tasks_are_requeued() {
    for outcome in [failed(), no_credit()] {
        let mut bench = Bench::with_groups(&[]);
        bench.run_for_each(0..9, &outcome);
        assert_eq!(bench.run_for("0", &outcome), Verdict::Requeue, "ten in a row may be an outage");
        (0..9).for_each(|_| bench.run_for_each(1..9, &outcome));
        assert_eq!(["0", "8"].map(|group| bench.state_of(group).is_breaker_open()), [false, true]);
        assert!(!bench.state().is_breaker_open());
        assert_eq!(bench.core.take_new_pauses(FIRST).len(), 8);
    }
}

#[test]
fn a_lone_bad_input_fails_under_its_own_name() {
    let mut bench = Bench::with_groups(&[]);
    assert_eq!(bench.run_for("a", &failed()), Verdict::AsItIs);
}

#[test]
fn ten_groups_that_fail_together_open_the_activitys_breaker_and_none_of_their_own() {
    let mut bench = Bench::with_groups(&[]);
    bench.run_for_each(0..10, &failed());
    assert_eq!((bench.pause(), bench.why_no_poll(FIRST)), (Some(5_000), Some(Reason::Breaker)));
    for _ in 0..12 {
        bench.pass(bench.pause().unwrap_or(0));
        let probe = bench.enqueue("0");
        bench.pass(1_000);
        assert_eq!((bench.grant(&[probe]), bench.ask(probe)), (vec![0], Answer::Start(1)));
        assert_eq!(bench.end(probe, &failed()), Verdict::Requeue);
    }
    assert!(!bench.state_of("0").is_breaker_open());
}

#[test]
fn a_group_is_evidence_once_and_again_only_after_a_success_of_its_own() {
    let mut bench = Bench::with_groups(&[]);
    for groups in [0..5, 5..10] {
        bench.run_for_each(groups, &failed());
        bench.run_for("healthy", &Outcome::Succeeded);
    }
    bench.run_for_each(0..10, &failed());
    assert!(!bench.state().is_breaker_open());
    bench.run_for_each(0..10, &Outcome::Succeeded);
    bench.run_for_each(0..10, &failed());
    assert!(bench.state().is_breaker_open());
}

#[test]
fn a_success_that_started_before_a_failure_does_not_clear_the_group() {
    let mut bench = Bench::with_groups(&[]);
    let early = bench.start_for("0");
    bench.run_for_each(0..9, &failed());
    bench.end(early, &Outcome::Succeeded);
    bench.run_for("9", &failed());
    assert!(bench.state().is_breaker_open());
}

#[test]
fn groups_are_not_failing_together_while_a_call_among_theirs_is_still_running() {
    let mut bench = Bench::with_groups(&[]);
    for group in 0..20 {
        bench.run_for_each(group..group + 1, &failed());
        bench.run_for("healthy", &Outcome::Succeeded);
    }
    bench.run_for_each(20..30, &failed());
    let running = bench.start_for("slow");
    bench.run_for_each(30..45, &failed());
    assert!(!bench.state().is_breaker_open());
    bench.end(running, &failed());
    assert!(bench.state().is_breaker_open());
}

#[test]
fn the_more_groups_are_known_to_fail_the_more_it_takes_up_to_a_hundred() {
    for (known, needed) in [(25, 25), (150, 100)] {
        let mut bench = Bench::with_groups(&[]);
        for group in 0..known {
            bench.run_for_each(group..group + 1, &failed());
            bench.run_for("healthy", &Outcome::Succeeded);
        }
        bench.run_for_each(known..known + needed - 1, &failed());
        assert!(!bench.state().is_breaker_open(), "{known}");
        bench.run_for("the last", &failed());
        assert!(bench.state().is_breaker_open(), "{known}");
    }
}

/// The activity's breaker is open, and its first pause is over.
fn before_a_probe() -> Bench {
    let mut bench = Bench::with_groups(&[]);
    bench.run_for_each(0..10, &failed());
    bench.pass(5_000);
    bench
}

#[test]
fn a_sound_group_probes_at_once_and_nothing_is_claimed_once_the_round_is_full() {
    let mut bench = Bench::with_groups(&[]);
    bench.run_for_each(100..110, &Outcome::Succeeded);
    bench.run_for_each(0..10, &failed());
    bench.pass(5_000);
    let failing = ["7", "3"].map(|group| bench.enqueue(group));
    assert_eq!((bench.grant(&failing), bench.why_no_poll(FIRST)), (vec![], None), "it searches");
    bench.enqueue("unknown");
    (100..110).for_each(|group| _ = bench.start_for(&group.to_string()));
    assert_eq!(bench.why_no_poll(FIRST), Some(Reason::Breaker));
}

#[test]
fn unknown_groups_are_sampled_over_the_whole_search_and_the_oldest_make_room() {
    let mut bench = before_a_probe();
    let (mut tasks, mut probes) = (Vec::new(), Vec::new());
    for group in 100..800 {
        tasks.push(bench.enqueue(&group.to_string()));
        probes.extend(bench.grant(&tasks));
        bench.pass(10);
    }
    assert_eq!(probes, [0, 200, 400, 600]);
    assert_eq!((bench.queued(&tasks[..190]), bench.queued(&tasks[601..])), (0, 99));
}

#[test]
fn tasks_that_stay_queued_through_a_pause_do_not_end_the_next_search() {
    let mut bench = Bench::with_groups(&[]);
    bench.run_for_each(0..9, &failed());
    let (last, queued) = (bench.start_for("9"), bench.enqueue("0"));
    bench.end(last, &failed());
    bench.core.end_failed_round(FIRST, true, bench.now);
    bench.pass(5_000);
    assert_eq!(bench.grant(&[queued]), [0; 0]);
    bench.pass(1_000);
    assert_eq!(bench.grant(&[queued]), [0]);
}

#[test]
fn at_the_end_of_the_queue_the_probe_is_of_the_group_that_failed_longest_ago() {
    let mut bench = before_a_probe();
    let tasks = ["7", "3", "5"].map(|group| bench.enqueue(group));
    assert_eq!(bench.in_millis(bench.core.next_grant_at(FIRST, bench.now)), Some(1_000));
    bench.pass(1_000);
    assert_eq!(bench.grant(&tasks), [1]);
}

#[test]
fn a_search_is_bounded_and_in_a_long_outage_short() {
    for (pause_length, expected) in [(160_000, 20_000), (300_000, 3_000)] {
        let mut bench = before_a_probe();
        bench.state().backoff.begin_with(PauseKind::Breaker, pause_length);
        let (began, first) = (bench.now.wall, bench.enqueue("0"));
        while bench.grant(&[first]).is_empty() && bench.now.wall < began + 30_000 {
            bench.pass(500);
            bench.enqueue("1");
        }
        assert_eq!(bench.now.wall - began, expected);
    }
}

#[test]
fn under_a_slow_rate_a_failing_group_waits_for_a_search_too() {
    for (rate, expected) in [("0.5", vec![]), ("1", vec![0])] {
        let mut bench = Bench::with_groups(&[("TASKS_PER_SECOND", rate)]);
        bench.run_for("a", &failed());
        bench.pass(2_000);
        let task = bench.enqueue("a");
        assert_eq!(bench.grant(&[task]), expected, "{rate}");
    }
}

#[test]
fn a_long_wait_pauses_only_its_group_even_when_the_api_is_blamed_too() {
    let mut bench = Bench::with_groups(&[]);
    bench.run_for_each(0..9, &told_to_wait(3_600));
    assert_eq!(bench.core.learned_rate(FIRST), None);
    bench.run_for("9", &told_to_wait(3_600));
    let now = bench.now.wall;
    assert_eq!(bench.state_of("9").pause_at(now).map(|pause| pause.end() - now), Some(3_600_000));
    assert_eq!((bench.core.learned_rate(FIRST), bench.pause()), (Some(0.5), None));
}

#[test]
fn ten_idle_groups_that_are_throttled_within_five_minutes_show_a_shared_limit() {
    for (gap, expected) in [(33_000, Some(1_000)), (34_000, None)] {
        let mut bench = Bench::with_groups(&[]);
        for group in 0..10 {
            assert_eq!(bench.core.learned_rate(FIRST), None);
            bench.run_for("healthy", &Outcome::Succeeded);
            bench.pass(gap);
            bench.run_for_each(group..group + 1, &told_to_wait(1));
        }
        assert_eq!(bench.pause(), expected, "{gap}");
    }
}

#[test]
fn the_throttle_of_a_busy_group_is_its_own() {
    let mut bench = Bench::with_groups(&[]);
    bench.run_for_each(0..20, &Outcome::Succeeded);
    bench.run_for_each(0..20, &THROTTLED);
    assert_eq!(bench.core.learned_rate(FIRST), None);
    assert!(bench.state_of("19").learned_rate().is_some());
}

#[test]
fn a_groups_round_of_probes_ends_by_itself_and_its_failures_are_forgotten_after_an_hour() {
    let mut bench = Bench::with_groups(&[("BREAKER_FAILURES", "2")]);
    for pause in [0, 5_000, 10_000, 60_000] {
        bench.run_for("a", &failed());
        bench.pass(pause);
    }
    let now = bench.now.wall;
    assert_eq!(bench.state_of("a").pause_at(now).map(|pause| pause.end() - now), Some(20_000));
    bench.pass(3_619_000);
    assert_eq!(bench.stored().groups.each.len(), 1);
    bench.pass(1_000);
    assert_eq!(bench.queue().groups.failing().count(), 0);
    assert_eq!(bench.queue().groups.limiters().count(), 1, "only the stand-in for unknown groups should be left");
}

#[test]
fn a_wait_of_ten_seconds_is_still_about_a_rate_and_so_holds_for_all() {
    let mut bench = Bench::with_groups(&[]);
    bench.run_for_each(0..10, &told_to_wait(10));
    assert_eq!(bench.pause(), Some(10_000));
}

#[test]
fn a_group_is_busy_for_two_seconds_after_its_last_start() {
    for (gap, shows_shared_limit) in [(1_989, false), (1_990, true)] {
        let mut bench = Bench::with_groups(&[]);
        bench.run_for_each(0..10, &Outcome::Succeeded);
        bench.pass(gap);
        bench.run_for_each(0..10, &THROTTLED);
        assert_eq!(bench.core.learned_rate(FIRST).is_some(), shows_shared_limit, "{gap}");
    }
}

#[test]
fn each_pause_of_a_group_is_told_to_the_drain_once() {
    let mut bench = Bench::with_groups(&[]);
    for _ in 0..2 {
        let tasks = [(); 2].map(|()| bench.enqueue("a"));
        bench.pass(10_000);
        assert_eq!((bench.grant(&tasks), bench.ask(tasks[0])), (vec![0], Answer::Start(1)));
        bench.end(tasks[0], &told_to_wait(20));
        bench.core.leave(tasks[1], bench.now);
        assert_eq!(bench.core.take_new_pauses(FIRST).len(), 1);
        bench.pass(20_000);
    }
    bench.run_for("a", &Outcome::Succeeded);
    assert_eq!(bench.core.take_new_pauses(FIRST).len(), 0);
}

#[test]
fn a_group_that_nothing_holds_back_is_kept_for_a_minute() {
    let mut bench = Bench::with_groups(&[]);
    bench.run_for("a", &Outcome::Succeeded);
    for (time, limiters) in [(59_000, 2), (1_000, 1)] {
        bench.pass(time);
        assert_eq!(bench.queue().groups.limiters().count(), limiters);
    }
}
