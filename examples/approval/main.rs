//! A manual approval. The handler sends a link and leaves its task open, and another process answers the task when
//! someone follows that link.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::json;
use sfn_activity_worker::{Callbacks, Context, Failure, Reply, TaskToken, Worker};

const LINK: &str = "https://example.com/approvals?token=";

#[derive(Deserialize)]
struct Request {
    id: u64,
    summary: String,
}

/// Writes a file to the outbox, in place of sending an e-mail.
async fn ask(outbox: PathBuf, request: Request, context: Context) -> Result<Reply, Failure> {
    let mail = format!("Please approve: {}\n{LINK}{}\n", request.summary, context.token().to_url_safe());
    std::fs::write(outbox.join(format!("{}.txt", request.id)), mail)?;
    Ok(Reply::Deferred)
}

/// What the server behind the link would do.
async fn answer(link: &str, approved: bool) -> Result<(), sfn_activity_worker::Error> {
    let token = TaskToken::from_url_safe(link.trim().trim_start_matches(LINK))?;
    let callbacks = Callbacks::from_env().await?;
    if approved {
        callbacks.succeed(&token, json!({"approved": true})).await
    } else {
        callbacks.fail(&token, Failure::new("Approval.Rejected", "the approver said no")).await
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [verb, link] if verb == "approve" || verb == "reject" => answer(link, verb == "approve").await?,
        [] => {
            let outbox = PathBuf::from(std::env::var_os("OUTBOX").ok_or("set OUTBOX to a folder for the e-mails")?);
            let worker =
                Worker::from_env().requeue(true).handler(move |request, context| ask(outbox.clone(), request, context));
            let worker = worker.build()?;
            match std::env::var_os("AWS_LAMBDA_RUNTIME_API") {
                Some(_) => worker.serve_lambda().await?,
                None => println!("{} asked", worker.run().await?.deferred),
            }
        }
        _ => return Err("usage: approval [approve LINK | reject LINK]".into()),
    }
    Ok(())
}
