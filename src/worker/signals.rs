//! SIGTERM and Ctrl-C: the first stops the drain, and a second ends the process.

use std::future::Future;
use std::io;

use tracing::{info, warn};

use crate::model::{Error, Stop};

/// Runs on the I/O thread, so a blocked handler can't keep a signal from being seen.
pub(crate) async fn obey<T>(
    stop: Stop,
    before_exit: fn(),
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let mut signals = Signals::listen().map_err(|error| Error::host("can't listen for signals", error))?;
    let obeying = async {
        signals.next().await;
        info!("stopping: open polls and tasks in hand end first. A second signal exits at once");
        stop.signal();
        signals.next().await;
        warn!("exiting at once: tasks in hand come back only through their state's timeout");
        before_exit();
        std::process::exit(130)
    };
    // `obeying` never returns, so the work is never dropped.
    tokio::select! {
        biased;
        never = obeying => never,
        result = work => result,
    }
}

#[cfg(unix)]
struct Signals([tokio::signal::unix::Signal; 2]);

#[cfg(unix)]
impl Signals {
    fn listen() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        // A signal stays queued if its branch loses.
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    fn listen() -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
