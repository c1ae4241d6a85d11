//! The default handler.

use super::network::Op;
use super::rig::Rig;

#[tokio::test(start_paused = true)]
async fn echo_keeps_every_digit_and_answers_any_input_once() {
    let rig = Rig::new();
    let number = "[123456789012345678901234567890, 0.10, 1e400]";
    let cases = [(format!(r#"{{"value": {number}}}"#), number)];
    let cases =
        cases.into_iter().chain(["null", r#""text""#, "[1, 2, 3]", "{}"].map(|input| (input.to_owned(), "null")));
    let tasks: Vec<_> = cases.map(|(input, echo)| (rig.start(input), echo)).collect();
    let summary = rig.invoke(rig.worker()).await.unwrap();
    assert_eq!(rig.network.calls(Op::Success).len(), tasks.len() + summary.releases as usize);
    for (task, echo) in tasks {
        assert_eq!(rig.output(task), format!(r#"{{"result":"SUCCESS","echo":{echo}}}"#));
    }
}

#[tokio::test(start_paused = true)]
async fn echo_takes_null_for_a_field_left_out() {
    let rig = Rig::new();
    let task = rig.start(r#"{"delay_ms": null, "fail": {"error": "Name", "cause": null}}"#);
    rig.invoke(rig.worker()).await.unwrap();
    assert_eq!(rig.failure(task), ("Name".to_owned(), String::new()));
}
