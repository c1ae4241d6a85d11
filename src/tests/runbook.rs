//! Brings about the cause of each alarm, and checks that the runbook shows what `status` then prints.

use serde_json::json;
use tokio::time::{sleep, timeout};

use super::backlog::numbered;
use super::network::{DENY, Effect, Op};
use super::observed::{Look, Observed, more_inputs, of_tenant};
use super::rig::secs;
use crate::lease::Pause;

const RUNBOOK: &str = include_str!("../../docs/runbook.md");
const REFERENCE: &str = include_str!("../../docs/reference/status.md");

/// The first sample under the heading must be the output. Its figures may differ, and a line `...` ends it early.
#[track_caller]
fn assert_shown(page: &str, heading: &str, look: &Look) {
    println!("{heading}\n{}", look.text);
    let section = page.split_once(&format!("# {heading}\n")).unwrap().1.split("\n## ").next().unwrap();
    let sample = section.split_once("```text\n").expect(heading).1.split("```").next().unwrap();
    let words = |text: &str| {
        let without_figures = text.replace(|it: char| it.is_ascii_digit() || it == '~', "");
        Vec::from_iter(without_figures.split_whitespace().map(str::to_owned))
    };
    let (mut printed, shown) = (words(&look.text), words(sample.trim_end().trim_end_matches("...")));
    if sample.trim_end().ends_with("...") {
        printed.truncate(shown.len());
    }
    assert_eq!(shown, printed, "under {heading:?}, for:\n{}", look.text);
}

#[tokio::test(start_paused = true)]
async fn invocations_fail() {
    let queue = Observed::new(numbered(0..40), 1, |worker| worker);
    let rig = &queue.backlog.rig;
    rig.network.follow(|op| if op == Op::Poll { DENY } else { Effect::Pass });
    sleep(secs(300)).await;
    rig.invoke(queue.worker.clone()).await.unwrap_err();
    assert_shown(RUNBOOK, "Invocations fail", &queue.look().await);
}

#[tokio::test(start_paused = true)]
async fn no_invocations() {
    let queue = Observed::new(numbered(0..40), 1, |worker| worker);
    sleep(secs(900)).await;
    assert_shown(RUNBOOK, "No invocations", &queue.look().await);
}

#[tokio::test(start_paused = true)]
async fn no_task_starts() {
    let queue = Observed::new(numbered(0..40), 1, |worker| worker);
    let rig = &queue.backlog.rig;
    let pause = Some(Pause::by_operator(None));
    rig.edit_item(rig.stack.activity.as_str(), |item| item.back_pressure.scope.operator.pause = pause);
    assert_shown(RUNBOOK, "No task starts", &queue.looks([990]).await[0]);
}

#[tokio::test(start_paused = true)]
async fn tasks_time_out() {
    let queue = Observed::new(numbered(0..40), 25, |worker| worker.concurrency(3));
    // Dropping the invocation is what a crash does.
    timeout(secs(30), queue.backlog.rig.invoke(queue.worker.clone())).await.unwrap_err();
    sleep(secs(45)).await;
    assert_shown(RUNBOOK, "Tasks time out", &queue.look().await);
}

#[tokio::test(start_paused = true)]
async fn tasks_wait_too_long() {
    let queue = Observed::new(numbered(0..2_000), 1, |worker| worker.tasks_per_second(2.0));
    let (looks, _) = queue.observe((0.3, more_inputs()), [910], || true).await;
    assert_shown(RUNBOOK, "Tasks wait too long", &looks[0]);
}

#[tokio::test(start_paused = true)]
async fn every_task_fails() {
    let failing = (0..).map(|number| json!({"number": number, "error": "InvalidOrder"}));
    let (looks, _) = Observed::new([], 1, |worker| worker).observe((2.0, failing), [330], || true).await;
    assert_shown(RUNBOOK, "Every task fails", &looks[0]);
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_paused() {
    let failing = (0..100).map(|number| json!({"number": number, "error": "KeyError"}));
    let queue = Observed::new(failing, 1, |worker| worker.concurrency(4));
    assert_shown(RUNBOOK, "The queue is paused", &queue.looks([400]).await[0]);
}

#[tokio::test(start_paused = true)]
async fn a_machine_is_not_watched() {
    let queue = Observed::new([], 1, |worker| worker);
    let stack = &queue.backlog.rig.stack;
    stack.stand_in.add_machine("refunds", &stack.activity, json!({})).unwrap();
    assert_shown(RUNBOOK, "A machine is not watched", &queue.look().await);
}

#[tokio::test(start_paused = true)]
async fn the_reference_shows_a_paused_tenant() {
    let broken = (0..14).map(|number| json!({"tenant": "acme", "number": number, "error": "AuthenticationError"}));
    let queue = Observed::new(broken, 1, |worker| worker.group_key("/tenant"));
    let (looks, _) = queue.observe((2.5, of_tenant("fine", more_inputs())), [540], || true).await;
    assert_shown(REFERENCE, "status", &looks[0]);
}
