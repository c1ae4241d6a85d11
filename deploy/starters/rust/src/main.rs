use std::process::ExitCode;

use serde::{Deserialize, Serialize};
use sfn_activity_worker::{Builder, Context, Failure, Worker};

#[derive(Deserialize)]
struct Order {
    items: u64,
}

#[derive(Serialize)]
struct Quote {
    cents: u64,
}

/// When a vendor says to wait, return `Failure::retry_after`, and the whole queue pauses and slows down.
async fn quote(order: Order, _: Context) -> Result<Quote, Failure> {
    match order.items {
        items @ 1..=1_000 => Ok(Quote { cents: items * 250 }),
        _ => Err(Failure::new("InvalidOrder", "order from 1 to 1,000 items")), // no rule retries it
    }
}

fn worker() -> Builder {
    Worker::from_env().handler(quote)
}

/// In Lambda this serves invocations. Elsewhere it has the commands that `cargo run` lists.
#[tokio::main]
async fn main() -> ExitCode {
    worker().main().await
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use sfn_activity_worker::testing::{Outcome, TestKit};

    /// The real worker drains the sample tasks from Step Functions in memory.
    #[tokio::test(start_paused = true)]
    async fn it_prices_the_sample_tasks() {
        let kit = TestKit::new(super::worker().concurrency(3).tasks_per_second(5.0)).unwrap();
        let tasks = include_str!("../tasks.jsonl").lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let executions: Vec<_> = tasks.map(|task| kit.start(task)).collect();
        kit.finish_all(&executions).await.unwrap();
        assert_eq!(executions[1].outcome(), Outcome::Succeeded(json!({"cents": 500})));
    }
}
