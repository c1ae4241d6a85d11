//! The memory that all of a worker's large inputs and outputs share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Changes;

pub(crate) struct Memory {
    bytes: usize,
    free: Arc<Semaphore>,
    /// Room for one output beyond the bound. Inputs may hold all the rest, and give it up only after their outputs.
    overdraft: Arc<Semaphore>,
    waiting: AtomicUsize,
    changes: Changes,
}

/// Dropping it gives the memory back.
pub(crate) struct Reservation {
    _permit: OwnedSemaphorePermit,
}

impl Memory {
    /// A quarter of the function's. Outside Lambda, as if that had 1 GB.
    pub(crate) fn of_function(changes: Changes) -> Arc<Self> {
        let size = std::env::var("AWS_LAMBDA_FUNCTION_MEMORY_SIZE").unwrap_or_default();
        let megabytes = size.trim().parse::<u16>().unwrap_or(1_024);
        let bytes = (usize::from(megabytes) << 20) / 4;
        Arc::new(Self {
            bytes,
            free: Arc::new(Semaphore::new(bytes)),
            overdraft: Arc::new(Semaphore::new(1)),
            waiting: AtomicUsize::new(0),
            changes,
        })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// While a task waits for memory, the rest are better off in the queue.
    pub(crate) fn is_awaited(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) > 0
    }

    pub(crate) async fn reserve_for_input(&self, bytes: usize) -> Reservation {
        let _waiting = Waiting::new(self);
        acquire(&self.free, bytes.min(self.bytes)).await
    }

    pub(crate) async fn reserve_for_output(&self, bytes: usize) -> Reservation {
        let _waiting = Waiting::new(self);
        // Both only wait, and the one that loses gives back what it had gathered.
        tokio::select! {
            biased;
            reservation = acquire(&self.free, bytes.min(self.bytes)) => reservation,
            reservation = acquire(&self.overdraft, 1) => reservation,
        }
    }
}

async fn acquire(semaphore: &Arc<Semaphore>, permits: usize) -> Reservation {
    let permits = permits.try_into().unwrap_or(u32::MAX);
    let permit = semaphore.clone().acquire_many_owned(permits).await;
    Reservation { _permit: permit.expect("nothing closes these semaphores") }
}

struct Waiting<'a>(&'a Memory);

impl<'a> Waiting<'a> {
    fn new(memory: &'a Memory) -> Self {
        memory.waiting.fetch_add(1, Ordering::Relaxed);
        Self(memory)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Ordering::Relaxed);
        self.0.changes.announce();
    }
}
