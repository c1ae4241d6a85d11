//! The least that a worker can do with the SDK: 16 loops that poll, echo and report.
//! It has no heartbeat, budget or log. One thread and mimalloc make it as quick as it gets.

use aws_sdk_sfn::Client;
use serde_json::{Value, json};

type Error = Box<dyn std::error::Error + Send + Sync>;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

async fn work(client: Client, activity: String) -> Result<(), Error> {
    loop {
        let task = client.get_activity_task().activity_arn(&activity).worker_name("bare").send().await?;
        if let (Some(token), Some(input)) = (task.task_token, task.input) {
            let output = json!({"result": "SUCCESS", "echo": serde_json::from_str::<Value>(&input)?["value"]});
            client.send_task_success().task_token(token).output(output.to_string()).send().await?;
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let activity = std::env::var("WORKER_ACTIVITY_ARN")?;
    let client = Client::new(&aws_config::load_defaults(aws_config::BehaviorVersion::latest()).await);
    let mut loops = tokio::task::JoinSet::from_iter((0..16).map(|_| work(client.clone(), activity.clone())));
    loops.join_next().await.ok_or("no loop ran")??
}
