//! `demo --groups`: a small tenant behind a large one, first without a group key and then with one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::error::CliResult;
use super::invoke::invoke_for_demo;
use super::local::{Stack, sample_state};
use super::local_run::connect;
use super::output::print;
use super::progress::Progress;
use crate::stand_in::http::Server;
use crate::worker::Worker;

const LARGE: usize = 60;
const SMALL: usize = 3;
const PER_SECOND: f64 = 10.0;

pub(super) async fn run() -> CliResult {
    print(format_args!(
        "A large tenant queues {LARGE} tasks. Then a small tenant queues {SMALL}. The worker starts {PER_SECOND} a second.\n\
         Below, a dot is a task of the large tenant, and an S is a task of the small one."
    ))?;
    print("\nWithout a group key:")?;
    drain("").await?;
    print("\nWith WORKER_GROUP_KEY=/tenant:")?;
    drain("/tenant").await
}

async fn drain(group_key: &str) -> CliResult {
    let stack = Stack::new(sample_state()?)?;
    let server = Server::start(stack.stand_in.clone(), 0, Duration::ZERO).await?;
    for tenant in ["large"; LARGE].into_iter().chain(["small"; SMALL]) {
        stack.start(json!({"tenant": tenant}).to_string().into())?;
    }
    let starts = Arc::new(Mutex::new(Vec::new()));
    let (record, began) = (starts.clone(), Instant::now());
    let builder = Worker::builder().handler(move |input: Value, _| {
        record.lock().push((input["tenant"] == "small", began.elapsed()));
        std::future::ready(Ok(()))
    });
    let builder =
        builder.requeue(true).group_key(group_key).tasks_per_second(PER_SECOND).poll_time(Duration::from_millis(300));
    let progress = Progress::waiting("Running the tasks");
    invoke_for_demo(&connect(builder, &[stack], &server).build()?).await?;
    drop(progress);

    let starts = starts.lock();
    print(String::from_iter(starts.iter().map(|(is_small, _)| if *is_small { 'S' } else { '.' })))?;
    let last = starts.iter().rposition(|(is_small, _)| *is_small).ok_or("the demo was stopped")?;
    let ahead = starts[..last].iter().filter(|(is_small, _)| !is_small).count();
    let seconds = starts[last].1.as_secs_f64();
    print(format_args!("The small tenant was done after {seconds:.1} s, behind {ahead} of the large one's tasks."))
}
