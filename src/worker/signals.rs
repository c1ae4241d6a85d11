//! Signals: the first stops the drain, and a second ends the process.

use std::future::Future;
use std::io;
use std::time::Duration;

use tokio::time::Instant;
use tracing::{info, warn};

use crate::model::{Error, Stop};
use crate::telemetry::{SIGNALS_TARGET, flush_logs};

/// One request to stop can arrive twice: `timeout` signals its child, and then its whole process group.
const REPEAT_WINDOW: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Obey {
    /// SIGTERM and Ctrl-C.
    Terminate,
    /// SIGHUP too. A library leaves that to its program, which may reload on it.
    #[cfg(feature = "main")]
    HangUpToo,
}

/// Runs on the I/O thread, so a blocked handler can't keep a signal from being seen.
pub(crate) async fn obey<T>(
    obey: Obey,
    stop: Stop,
    before_exit: impl Fn(),
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let mut signals = Signals::listen(obey).map_err(|error| Error::host("can't listen for signals", error))?;
    let obeying = async {
        let first = signals.next().await;
        info!(target: SIGNALS_TARGET, "stopping once the open polls and running tasks have ended. Send a second signal to exit at once");
        stop.signal();
        second_signal(first, async || signals.next().await).await;
        warn!(target: SIGNALS_TARGET, "exiting at once: any running task stays unanswered until its state times out");
        before_exit();
        flush_logs(Duration::from_millis(200));
        std::process::exit(130)
    };
    // `obeying` never returns, so the work is never dropped.
    tokio::select! {
        biased;
        never = obeying => never,
        result = work => result,
    }
}

async fn second_signal(first: usize, mut next: impl AsyncFnMut() -> usize) {
    let began = Instant::now();
    while next().await == first && began.elapsed() < REPEAT_WINDOW {}
}

#[cfg(unix)]
pub(crate) struct Signals(Vec<tokio::signal::unix::Signal>);

#[cfg(unix)]
impl Signals {
    pub(crate) fn listen(obey: Obey) -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        let hang_up = (obey != Obey::Terminate && !hang_up_may_be_ignored()).then(SignalKind::hangup);
        let kinds = [SignalKind::terminate(), SignalKind::interrupt()].into_iter().chain(hang_up);
        kinds.map(signal).collect::<Result<_, _>>().map(Self)
    }

    /// The number tells one kind of signal from another.
    pub(crate) async fn next(&mut self) -> usize {
        use std::task::{Context, Poll};
        let mut ready = |context: &mut Context| self.0.iter_mut().position(|it| it.poll_recv(context).is_ready());
        std::future::poll_fn(|context| ready(context).map_or(Poll::Pending, Poll::Ready)).await
    }
}

/// Listening for SIGHUP would undo `nohup`, and only Linux tells safe code whether that is in force.
#[cfg(unix)]
fn hang_up_may_be_ignored() -> bool {
    #[cfg(all(target_os = "linux", feature = "cli"))]
    if let Ok(status) = procfs::process::Process::myself().and_then(|process| process.status()) {
        return status.sigign & 1 != 0;
    }
    true
}

#[cfg(windows)]
pub(crate) struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    pub(crate) fn listen(_: Obey) -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    pub(crate) async fn next(&mut self) -> usize {
        self.0.recv().await;
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_signal_that_repeats_at_once_is_no_second_signal() {
        for (kind, expected_ms) in [(0, 600), (1, 200)] {
            let began = Instant::now();
            let every_200_ms = async || {
                tokio::time::sleep(Duration::from_millis(200)).await;
                kind
            };
            second_signal(0, every_200_ms).await;
            assert_eq!(began.elapsed().as_millis(), expected_ms);
        }
    }
}
