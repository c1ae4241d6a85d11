//! Inputs that are blamed for a throttle or a crash.

use super::bench::{ACTIVITY, Answer, Bench, EPOCH, FIRST, SECOND, THROTTLED, told_to_wait};
use crate::admission::{Outcome, Reason, Refusal};
use crate::lease::{Crashes, Digest, PauseKind};

const REQUEUE: &[(&str, &str)] = &[("REQUEUE", "true")];

impl Bench {
    fn refusal_of_input(&mut self, input: &str) -> Option<Refusal> {
        let (task, refusal) = self.arrive(FIRST, Some(input), None, 10);
        self.core.leave(task, self.now);
        refusal
    }

    fn watch(&mut self, suspects: &[&str], listed: &[&str]) {
        let [suspects, listed] = [suspects, listed].map(|inputs| inputs.iter().map(|it| Digest::of(it)).collect());
        self.core.apply_crashes(FIRST, &Crashes { watch_until: EPOCH + 600_000, suspects }, &listed, self.now);
    }
}

#[test]
fn an_input_pauses_the_queue_once_and_then_waits_by_itself() {
    let mut bench = Bench::new(1, REQUEUE);
    bench.run(Some("large"), &told_to_wait(2));
    assert_eq!(bench.pause(), Some(2_000));
    assert_eq!(bench.refusal_of_input("other"), Some(Refusal::Paused));
    for own_wait in [5_000, 10_000] {
        bench.pass(2_000);
        let pace = bench.state().pacing.pace.clone();
        bench.run(Some("large"), &told_to_wait(2));
        assert_eq!((bench.pause(), bench.state().pacing.pace.clone()), (None, pace));
        bench.pass(own_wait - 1);
        assert_eq!(["large", "other"].map(|input| bench.refusal_of_input(input)), [Some(Refusal::InputWaits), None]);
        bench.pass(1);
        assert_eq!(bench.refusal_of_input("large"), None);
    }
}

#[test]
fn an_input_that_the_api_has_accepted_stays_evidence() {
    let mut bench = Bench::new(1, REQUEUE);
    bench.run(Some("same"), &Outcome::Succeeded);
    for _ in 0..2 {
        bench.pass(5_000);
        bench.run(Some("same"), &told_to_wait(2));
        assert_eq!(bench.pause(), Some(2_000));
    }
}

#[test]
fn while_every_call_is_throttled_the_rounds_grow_and_one_success_frees_their_inputs() {
    let mut bench = Bench::new(1, REQUEUE);
    let mut sizes = Vec::new();
    for input in 0..12 {
        bench.pass(bench.pause().unwrap_or(0).max(2_500));
        bench.run(Some(&input.to_string()), &THROTTLED);
        sizes.push(bench.state().backoff.round_size());
    }
    sizes.dedup();
    assert_eq!(sizes, [1, 2, 4, 8]);
    bench.pass(bench.pause().unwrap_or(0) + 2_000);
    bench.run(Some("11"), &Outcome::Succeeded);
    assert!(!bench.state().backoff.is_on(PauseKind::Api));
    assert!(bench.stored().inputs.each.len() <= 3, "{:?}", bench.stored().inputs);
}

#[test]
fn a_thousand_inputs_are_remembered_in_full_and_more_in_short_and_none_for_long() {
    let mut bench = Bench::new(1, &[]);
    let inputs = || (0..1_100).map(|input| Digest::of(&input.to_string()));
    inputs().for_each(|input| _ = bench.queue().inputs.record(input, &told_to_wait(2), EPOCH, false, EPOCH));
    let remembered = |bench: &Bench| (bench.stored().inputs.each.len(), bench.stored().inputs.more.len());
    assert_eq!(remembered(&bench), (1_000, 100));
    assert!(inputs().all(|input| bench.queue().inputs.blame(input).is_some()));
    bench.pass(3_602_000);
    assert_eq!(remembered(&bench), (0, 0));
}

#[test]
fn during_a_watch_a_task_starts_once_it_is_listed_and_a_suspect_once_it_is_alone() {
    let mut bench = Bench::new(2, REQUEUE);
    bench.watch(&["suspect", "other"], &[]);
    let first = bench.claim(FIRST, Some("plain"));
    assert_eq!(bench.ask(first), Answer::Wait(Some(2_000)));
    assert_eq!(bench.core.needs(ACTIVITY, true, bench.now).running_inputs, [Digest::of("plain")].into());
    let second = bench.claim(FIRST, Some("suspect"));
    bench.watch(&["suspect", "other"], &["plain", "suspect"]);
    assert_eq!([bench.ask(first), bench.ask(second)], [Answer::Start(1), Answer::Wait(Some(65_000))]);
    assert_eq!(bench.refusal_of_input("other"), Some(Refusal::SuspectRunsAlone));
    assert_eq!([bench.why_no_poll(FIRST), bench.why_no_poll(SECOND)], [Some(Reason::Crash), None]);
    bench.end(first, &Outcome::Succeeded);
    assert_eq!(bench.ask(second), Answer::Start(1));
    bench.end(second, &Outcome::Succeeded);
    assert_eq!(bench.core.needs(ACTIVITY, true, bench.now).cleared_suspects, [Digest::of("suspect")].into());
    assert_eq!(bench.why_no_poll(FIRST), None);
}

#[test]
fn while_a_suspect_is_expected_polls_open_one_at_a_time() {
    let mut bench = Bench::new(1, REQUEUE);
    bench.watch(&["suspect"], &[]);
    bench.core.open_poll(FIRST, bench.now.instant);
    assert_eq!(bench.why_no_poll(FIRST), Some(Reason::Crash));
    bench.arrive(FIRST, Some("plain"), None, 10);
    assert_eq!(bench.why_no_poll(FIRST), None);
}

#[test]
fn a_suspect_that_is_throttled_or_cannot_be_called_stays_a_suspect() {
    for outcome in [THROTTLED, Outcome::Unavailable { why: "denied".to_owned() }] {
        let mut bench = Bench::new(1, REQUEUE);
        bench.watch(&["suspect"], &[]);
        let task = bench.claim(FIRST, Some("suspect"));
        bench.watch(&["suspect"], &["suspect"]);
        assert_eq!(bench.ask(task), Answer::Start(1));
        bench.end(task, &outcome);
        assert_eq!(bench.core.needs(ACTIVITY, true, bench.now).cleared_suspects, [].into(), "{outcome:?}");
        bench.pass(10_000);
        assert!(bench.claim(FIRST, Some("suspect")).is_suspect, "{outcome:?}");
    }
}

#[test]
fn two_calls_with_one_input_that_are_throttled_together_are_both_evidence() {
    let mut bench = Bench::new(1, REQUEUE);
    let inputs = &mut bench.queue().inputs;
    let outcomes = [EPOCH + 10, EPOCH + 20].map(|at| inputs.record(Digest::of("same"), &THROTTLED, EPOCH, false, at));
    assert_eq!(outcomes, [THROTTLED, THROTTLED]);
}

#[test]
fn an_input_that_was_throttled_again_keeps_its_details_when_room_is_short() {
    let mut bench = Bench::new(1, REQUEUE);
    let (inputs, repeated) = (&mut bench.queue().inputs, Digest::of("repeated"));
    for at in [EPOCH, EPOCH + 1] {
        inputs.record(repeated, &THROTTLED, at, false, at);
    }
    for input in 0..1_001 {
        inputs.record(Digest::of(&input.to_string()), &told_to_wait(60), EPOCH, false, EPOCH + 2);
    }
    assert!(inputs.throttled.each.contains_key(&repeated));
}

#[test]
fn a_watch_that_is_over_holds_no_start_up() {
    let mut bench = Bench::new(1, REQUEUE);
    bench.pass(600_000);
    bench.watch(&["suspect"], &[]);
    bench.start(FIRST, Some("suspect"));
}

#[test]
fn a_successor_knows_that_a_throttled_input_is_common_to_many_executions() {
    let mut bench = Bench::new(1, REQUEUE);
    bench.run(Some("same"), &Outcome::Succeeded);
    bench.run(Some("same"), &told_to_wait(2));
    let mut next = Bench::new(1, REQUEUE);
    next.core.merge(ACTIVITY, &Default::default(), &bench.stored(), next.now);
    assert_eq!(next.queue().inputs.blame(Digest::of("same")), None);
}
