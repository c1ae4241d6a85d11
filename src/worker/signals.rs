//! Signals: the first stops the drain, and a second ends the process.

use std::future::Future;
use std::io;
use std::time::Duration;

use tracing::{info, warn};

use crate::model::{Error, Stop};
use crate::telemetry::flush_logs;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Obey {
    /// SIGTERM and Ctrl-C.
    Terminate,
    /// SIGHUP too. A library leaves that to its program, which may reload on it.
    #[cfg(feature = "cli")]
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
        signals.next().await;
        info!("stopping: open polls and tasks in hand end first. A second signal exits at once");
        stop.signal();
        signals.next().await;
        warn!("exiting at once: tasks in hand come back only through their state's timeout");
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

    pub(crate) async fn next(&mut self) {
        use std::task::Poll;
        let mut any = |context: &mut std::task::Context| self.0.iter_mut().any(|it| it.poll_recv(context).is_ready());
        std::future::poll_fn(|context| if any(context) { Poll::Ready(()) } else { Poll::Pending }).await;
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

    pub(crate) async fn next(&mut self) {
        self.0.recv().await;
    }
}
