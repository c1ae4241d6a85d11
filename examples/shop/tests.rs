//! Runs the real worker and HTTP client against a mock supplier on 127.0.0.1. The test kit skips the waits between
//! retries.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::json;
use sfn_activity_worker::ErrorKind;
use sfn_activity_worker::testing::{Execution, Outcome, TestKit};

use super::{Shop, worker};

const FINE: &str = "200 OK";
const BUSY: &str = "429 Too Many Requests\r\nretry-after: 30";

/// The supplier gives these answers in turn, and then the last one for ever.
fn kit(answers: &'static [&str]) -> TestKit {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let supplier = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (stream, answer) in listener.incoming().zip(answers.iter().chain(answers.last().into_iter().cycle())) {
            let mut stream = stream.unwrap();
            BufReader::new(&stream).skip_until(b'}').unwrap();
            write!(stream, "HTTP/1.1 {answer}\r\nconnection: close\r\n\r\n{}", json!({"cents": 250, "number": 7}))
                .unwrap();
        }
    });
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let machine = include_str!("machine.asl.json");
    let kit = TestKit::new(worker(Shop { client, supplier })).unwrap();
    kit.with_state_on("quote", machine, "Quote").unwrap().with_state_on("buy", machine, "Buy").unwrap()
}

/// One execution for each activity, each against a supplier of its own.
async fn run_both(answers: &'static [&str]) -> Vec<Execution> {
    let mut executions = Vec::new();
    for activity in ["quote", "buy"] {
        let kit = kit(answers);
        executions.push(kit.start_on(activity, json!({"article": "lamp"})));
        kit.finish(executions.last().unwrap()).await.unwrap();
    }
    executions
}

fn errors(execution: &Execution) -> Vec<String> {
    execution.attempts().into_iter().filter_map(|attempt| attempt.error).collect()
}

#[tokio::test]
async fn each_activity_gives_its_own_answer() {
    let outcomes = Vec::from_iter(run_both(&[FINE]).await.iter().map(Execution::outcome));
    assert_eq!(outcomes, [json!({"cents": 250}), json!({"number": 7})].map(Outcome::Succeeded));
}

#[tokio::test]
async fn a_throttle_is_requeued() {
    for execution in run_both(&[BUSY, FINE]).await {
        assert_eq!(errors(&execution)[0], "Worker.Requeued");
        assert!(matches!(execution.outcome(), Outcome::Succeeded(_)));
    }
}

#[tokio::test]
async fn an_article_that_is_sold_out_is_caught_at_once() {
    for execution in run_both(&["410 Gone"]).await {
        assert_eq!(errors(&execution), ["Shop.SoldOut"]);
        assert_eq!(execution.caught_by().as_deref(), Some("Apologise"));
    }
}

#[tokio::test]
async fn an_outage_is_retried() {
    for execution in run_both(&["503 Service Unavailable", "502 Bad Gateway", FINE]).await {
        assert_eq!(errors(&execution), ["Worker.Retryable"; 2]);
        assert!(matches!(execution.outcome(), Outcome::Succeeded(_)));
    }
}

#[tokio::test]
async fn any_other_error_fails_with_its_whole_chain() {
    for execution in run_both(&["403 Forbidden"]).await {
        let Outcome::Failed { error, cause, .. } = execution.outcome() else { panic!("{:?}", execution.outcome()) };
        assert!(error == "Worker.TaskFailed" && cause.contains("could not be asked: HTTP status"), "{error}: {cause}");
        assert_eq!(execution.caught_by(), None);
    }
}

#[tokio::test]
async fn a_supplier_that_is_always_busy_fails_no_execution() {
    let error = kit(&[BUSY]).run(json!({"article": "lamp"})).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFinished);
    assert!(error.to_string().contains("its last attempt failed as Worker.Requeued"), "{error}");
}
