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

/// Your handler. If the API that it calls says to wait, return `Failure::retry_after`. The worker then pauses the
/// queue, slows down, and runs the task again.
async fn quote(order: Order, _: Context) -> Result<Quote, Failure> {
    match order.items {
        items @ 1..=1_000 => Ok(Quote { cents: items * 250 }),
        // machine.asl.json lists this name as a bad input, so the task fails at once.
        _ => Err(Failure::new("InvalidOrder", "order from 1 to 1,000 items")),
    }
}

fn worker() -> Builder {
    Worker::from_env().handler(quote)
}

/// In Lambda, this serves invocations. Anywhere else it is a command line: try `cargo run -- --help`.
#[tokio::main]
async fn main() -> ExitCode {
    worker().main().await
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use sfn_activity_worker::testing::{Outcome, TestKit};

    /// Runs two tasks through the real worker, with a stand-in for Step Functions.
    #[tokio::test(start_paused = true)]
    async fn it_prices_an_order_and_refuses_an_empty_one() {
        let kit = TestKit::new(super::worker()).unwrap();
        assert_eq!(kit.run(json!({"items": 2})).await.unwrap(), Outcome::Succeeded(json!({"cents": 500})));
        assert_eq!(kit.run(json!({"items": 0})).await.unwrap().error(), Some("InvalidOrder"));
    }
}
