//! Payloads past 256 KiB: they are kept in S3, and a state machine passes a pointer.

mod objects;
mod pointers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::Semaphore;
use tracing::warn;

use crate::config::settings::PAYLOAD_BUCKET;
use crate::handler::{Answer, BoxFuture, Context, Failure, Handler, Nature, Reply, Scope, Starting, names};
use crate::model::{Bucket, Error, ErrorKind, MAX_BATCH_BYTES, MAX_STORED_BYTES, Memory, Reservation};
use crate::service::{ObjectInfo, ServiceFault};
pub(crate) use objects::Payloads;
use objects::StoreError;
use pointers::Loaded;

/// The reads that one input makes side by side.
const READS_PER_INPUT: usize = 32;
/// Each read holds a socket, so the reads of an activity's inputs have a bound too.
const READS_PER_ACTIVITY: usize = 64;

/// For an activity without a bucket, which loads nothing.
pub(crate) fn warn_of_pointers(input: &str) {
    if pointers::may_have_pointer(input) {
        warn!("the input has a pointer to S3, which is not loaded because {PAYLOAD_BUCKET} is not set");
    }
}

pub(crate) fn wrap(inner: Arc<dyn Handler>, bucket: Bucket, memory: Arc<Memory>) -> Arc<dyn Handler> {
    let reads = Semaphore::new(READS_PER_ACTIVITY);
    Arc::new(Storing(Arc::new(Storage { inner, bucket, memory, reads, fault: Mutex::default() })))
}

struct Storing(Arc<Storage>);

struct Storage {
    inner: Arc<dyn Handler>,
    bucket: Bucket,
    memory: Arc<Memory>,
    reads: Semaphore,
    /// Why no output can be stored. The next drain tries again.
    fault: Mutex<Option<Error>>,
}

impl Handler for Storing {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let storage = self.0.clone();
        Box::pin(async move { storage.run(input, context).await })
    }

    fn start(&self, scope: &Arc<Scope>) -> Option<Starting> {
        *self.0.fault.lock() = None;
        self.0.inner.start(scope)
    }

    fn has_room(&self, claimed: usize) -> bool {
        self.0.inner.has_room(claimed) && !self.0.memory.is_awaited()
    }

    fn error(&self) -> Option<Error> {
        self.0.fault.lock().clone().or_else(|| self.0.inner.error())
    }

    fn inner(&self) -> Option<&dyn Handler> {
        Some(&*self.0.inner)
    }
}

impl Storage {
    async fn run(&self, input: String, context: Context) -> Answer {
        let scope = context.scope().clone();
        let store =
            scope.backends.store.as_deref().ok_or_else(|| Failure::retryable("this build has no support for S3"))?;
        let payloads = Payloads { store, bucket: &self.bucket, region: scope.spec.arn.region() };
        let (input, input_memory) = self.load(&payloads, input, &scope).await?;
        let reply = self.inner.call(input, context.clone()).await?;
        drop(input_memory);
        let Reply::Now(output) = reply else { return Ok(Reply::Deferred) };
        self.store(&payloads, output, &context).await.map(Reply::Now)
    }

    async fn store(&self, payloads: &Payloads<'_>, output: String, context: &Context) -> Result<String, Failure> {
        // A function's output has its memory already. Another is counted late, but then holds back further claims.
        let mut memory = context.notes().output_memory.take();
        if memory.is_none() && objects::is_for_s3(&output) {
            memory = Some(Arc::new(self.memory.reserve_for_output(output.len()).await));
        }
        let stored = payloads.offload(output).await;
        drop(memory);
        stored.map_err(|failed| {
            if failed.error.fault == ServiceFault::Permanent {
                *self.fault.lock() = Some(Error::new(ErrorKind::HandlerUnavailable, failed.to_string()));
            }
            Failure::retryable(failed)
        })
    }

    /// The input with its stored payloads, and the memory that it takes.
    async fn load(
        &self,
        payloads: &Payloads<'_>,
        input: String,
        scope: &Scope,
    ) -> Result<(String, Option<Reservation>), Failure> {
        let found = pointers::find(&input, &self.bucket)?;
        if found.others > 0 {
            let prefix = self.bucket.url("");
            warn!(
                pointers = found.others,
                prefix, "a pointer is not loaded, because it is not an S3 address under the configured prefix"
            );
        }
        if found.keys.is_empty() {
            return Ok((input, None));
        }
        let objects = self.describe_all(payloads, &found.keys).await?;
        let rest_of_input = input.len() - found.pointer_bytes;
        let bytes = found.keys.iter().map(|key| objects[key].bytes).fold(rest_of_input, usize::saturating_add);
        let most = if scope.spec.function().is_some() { MAX_BATCH_BYTES } else { MAX_STORED_BYTES };
        let limit = self.memory.bytes().min(most);
        if bytes > limit {
            let bound = "the smallest of 50 MiB, a quarter of the worker's memory, and 6 MB for a function";
            return Err(invalid(format!(
                "with its stored payloads the input has {bytes} bytes, and the limit is {limit}: {bound}"
            )));
        }
        let memory = self.memory.reserve_for_input(bytes).await;
        let downloads = objects.into_iter().map(|(key, info)| self.download(payloads, key, info, bytes));
        let loaded: Loaded = side_by_side(downloads.collect()).await?;
        Ok((pointers::replace(&input, &self.bucket, loaded, bytes), Some(memory)))
    }

    async fn describe_all(
        &self,
        payloads: &Payloads<'_>,
        keys: &[String],
    ) -> Result<BTreeMap<String, ObjectInfo>, Failure> {
        let heads = BTreeSet::from_iter(keys).into_iter().map(|key| self.describe(payloads, key.clone()));
        side_by_side(heads.collect()).await
    }

    async fn describe(&self, payloads: &Payloads<'_>, key: String) -> Result<(String, ObjectInfo), Failure> {
        let _socket = self.reads.acquire().await;
        let info = payloads.head(&key).await.map_err(not_read)?;
        Ok((key, info))
    }

    async fn download(
        &self,
        payloads: &Payloads<'_>,
        key: String,
        info: ObjectInfo,
        all_bytes: usize,
    ) -> Result<(String, String), Failure> {
        let _socket = self.reads.acquire().await;
        let bytes = payloads.get(&key, info.bytes, all_bytes).await.map_err(not_read)?;
        let text = String::from_utf8(bytes).map_err(|_| invalid(format!("the stored payload {key:?} is not UTF-8")))?;
        if info.is_text {
            return Ok((key, json!(text).to_string()));
        }
        serde_json::from_str::<IgnoredAny>(&text)
            .map_err(|error| invalid(format!("the stored payload {key:?} is not JSON: {error}")))?;
        if pointers::may_have_pointer(&text) {
            warn!("a pointer is not loaded, because it is inside another stored payload");
        }
        Ok((key, text))
    }
}

async fn side_by_side<T, C: Default + Extend<T>>(
    reads: Vec<impl Future<Output = Result<T, Failure>>>,
) -> Result<C, Failure> {
    stream::iter(reads).buffer_unordered(READS_PER_INPUT).try_collect().await
}

fn not_read(failed: StoreError) -> Failure {
    match failed.error.fault {
        ServiceFault::Rejected => invalid(failed.to_string()),
        // A denial would meet every task with a pointer, and the handler has not run.
        ServiceFault::Permanent => Failure::retryable(failed).of_nature(Nature::NotCalled),
        _ => Failure::retryable(failed),
    }
}

fn invalid(cause: String) -> Failure {
    Failure::new(names::INVALID_INPUT, cause)
}
