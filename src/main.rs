//! The `sfn-activity-worker` command.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

// The built-in handlers only wait, so one thread serves them all.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    sfn_activity_worker::own_binary().await
}
