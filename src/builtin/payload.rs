//! Payloads past 256 KiB: they are kept in S3, and a state machine passes a pointer.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde::de::IgnoredAny;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::handler::{Answer, BoxFuture, Context, Failure, Handler, Reply, Scope, Starting, names};
use crate::model::{Bucket, Changes, Error, ErrorKind, Fields, MAX_BATCH_BYTES, MAX_PAYLOAD_BYTES, MAX_STORED_BYTES};
use crate::service::{Call, Object, ObjectInfo, Outage, ServiceError, ServiceFault, Store, within};

/// The pointer that middy-store uses. It is stored data, and never changes.
const POINTER_KEY: &str = "@middy-store";
const MAX_POINTERS: usize = 1_000;
const MAX_DEPTH: usize = 128;
const ATTEMPTS: u32 = 3;
/// Room for the largest object on a slow CPU.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(120);

/// The memory that all of a worker's payloads in hand share.
pub(crate) struct Memory {
    bytes: usize,
    free: Semaphore,
    waiting: AtomicUsize,
    changes: Changes,
}

impl Memory {
    /// A quarter of the function's. Outside Lambda, as if that had 1 GB.
    pub(crate) fn of_function(changes: Changes) -> Arc<Self> {
        let megabytes =
            std::env::var("AWS_LAMBDA_FUNCTION_MEMORY_SIZE").ok().and_then(|size| size.trim().parse::<u16>().ok());
        let bytes = usize::from(megabytes.unwrap_or(1_024)) << 18;
        Arc::new(Self { bytes, free: Semaphore::new(bytes), waiting: AtomicUsize::new(0), changes })
    }

    async fn reserve(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        struct Waiting<'a>(&'a Memory);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.waiting.fetch_sub(1, Ordering::Relaxed);
                self.0.changes.announce();
            }
        }
        self.waiting.fetch_add(1, Ordering::Relaxed);
        let _waiting = Waiting(self);
        self.free.acquire_many(bytes.try_into().ok()?).await.ok()
    }
}

/// The objects under one prefix.
pub(crate) struct Payloads<'a> {
    pub(crate) store: &'a dyn Store,
    pub(crate) bucket: &'a Bucket,
    pub(crate) region: &'a str,
}

pub(crate) struct StoreError {
    pub(crate) action: &'static str,
    pub(crate) error: ServiceError,
}

impl Payloads<'_> {
    fn object<'a>(&'a self, key: &'a str) -> Object<'a> {
        Object { region: self.region, bucket: &self.bucket.name, key }
    }

    /// The output, or a pointer to it if it is too large for Step Functions. One that is too large
    /// for S3 as well is left to fail as such.
    pub(crate) async fn offload(&self, output: String) -> Result<String, StoreError> {
        if !(MAX_PAYLOAD_BYTES + 1..=MAX_STORED_BYTES).contains(&output.len()) {
            return Ok(output);
        }
        // Under its hash, a retry writes the same object again.
        let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, output.as_bytes());
        let url = self.bucket.url(String::from_iter(hash.as_ref().iter().map(|byte| format!("{byte:02x}"))));
        let key = self.bucket.key_of(&url).unwrap_or_default();
        attempt("s3:PutObject", || self.store.put(self.object(key), &output)).await?;
        Ok(json!({POINTER_KEY: url}).to_string())
    }
}

async fn attempt<'a, T>(action: &'static str, call: impl Fn() -> Call<'a, T>) -> Result<T, StoreError> {
    let (mut outage, mut attempts) = (None, 1);
    loop {
        match within(TRANSFER_TIMEOUT, call()).await {
            Err(error) if error.is_transient() && attempts < ATTEMPTS => {
                let pause = Outage::note(&mut outage, error, tokio::time::Instant::now()).pause();
                tokio::time::sleep(pause).await;
            }
            result => return result.map_err(|error| StoreError { action, error }),
        }
        attempts += 1;
    }
}

pub(crate) fn wrap(inner: Arc<dyn Handler>, bucket: Bucket, memory: Arc<Memory>) -> Arc<dyn Handler> {
    Arc::new(Storing(Arc::new(Storage { inner, bucket, memory, fault: Mutex::default() })))
}

struct Storing(Arc<Storage>);

struct Storage {
    inner: Arc<dyn Handler>,
    bucket: Bucket,
    memory: Arc<Memory>,
    /// Why no output can be stored. The next drain tries again.
    fault: Mutex<Option<Error>>,
}

impl Handler for Storing {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let storage = self.0.clone();
        Box::pin(async move { storage.run(input, context).await })
    }

    fn start(&self, scope: &Arc<Scope>) -> Option<Starting> {
        *self.0.fault() = None;
        self.0.inner.start(scope)
    }

    /// While a task waits for memory, the rest are better off in the queue.
    fn has_room(&self, claimed: usize) -> bool {
        self.0.inner.has_room(claimed) && self.0.memory.waiting.load(Ordering::Relaxed) == 0
    }

    fn error(&self) -> Option<Error> {
        self.0.fault().clone().or_else(|| self.0.inner.error())
    }

    fn inner(&self) -> Option<&dyn Handler> {
        Some(&*self.0.inner)
    }
}

impl Storage {
    fn fault(&self) -> MutexGuard<'_, Option<Error>> {
        self.fault.lock()
    }

    async fn run(&self, input: String, context: Context) -> Answer {
        let scope = context.scope().clone();
        let store = scope.backends.store.as_deref().ok_or_else(|| Failure::retryable("this build has no S3"))?;
        let payloads = Payloads { store, bucket: &self.bucket, region: scope.spec.arn.region() };
        let mut pointers = Vec::new();
        find_pointers(&input, &input, &self.bucket, MAX_DEPTH, &mut pointers)?;
        let (input, _memory) = match pointers.is_empty() {
            true => (input, None),
            false => self.load(&payloads, &input, &pointers, &scope).await?,
        };
        // A batch books one start for all its tasks.
        if scope.spec.batch.is_none() {
            context.wait_for_start().await?;
        }
        let Reply::Now(output) = self.inner.call(input, context).await? else { return Ok(Reply::Deferred) };
        payloads.offload(output).await.map(Reply::Now).map_err(|failed| {
            let message = describe(&failed, &self.bucket.url(""));
            if failed.error.fault == ServiceFault::Permanent {
                *self.fault() = Some(Error::new(ErrorKind::HandlerUnavailable, message.clone()));
            }
            Failure::retryable(message)
        })
    }

    async fn load(
        &self,
        payloads: &Payloads<'_>,
        input: &str,
        pointers: &[Pointer],
        scope: &Scope,
    ) -> Result<(String, Option<SemaphorePermit<'_>>), Failure> {
        let failure = |failed: StoreError, key: &str| {
            let name =
                if failed.error.fault == ServiceFault::Rejected { names::INVALID_INPUT } else { names::RETRYABLE };
            Failure::new(name, describe(&failed, key))
        };
        let is_function = scope.spec.function().is_some();
        let limit = self.memory.bytes.min(if is_function { MAX_BATCH_BYTES } else { MAX_STORED_BYTES });
        let (mut sizes, mut total) = (Vec::new(), input.len());
        for Pointer { key, place } in pointers {
            let info =
                attempt(GET, || payloads.store.head(payloads.object(key))).await.map_err(|it| failure(it, key))?;
            total = total.saturating_add(info.bytes) - place.len();
            if total > limit {
                let bound = "the least of 50 MiB, a quarter of the worker's memory, and 6 MB for a function";
                return Err(invalid(format!(
                    "with its stored payloads the input has at least {total} bytes, and the limit is {limit}: {bound}"
                )));
            }
            sizes.push(info);
        }
        let memory = self.memory.reserve(total).await;
        let (mut whole, mut copied) = (String::new(), 0);
        for (Pointer { key, place }, ObjectInfo { bytes, is_text }) in pointers.iter().zip(sizes) {
            let bytes = attempt(GET, || payloads.store.get(payloads.object(key), bytes))
                .await
                .map_err(|it| failure(it, key))?;
            let text =
                String::from_utf8(bytes).map_err(|_| invalid(format!("the stored payload {key:?} is not UTF-8")))?;
            let json = if is_text { json!(text).to_string() } else { text };
            serde_json::from_str::<IgnoredAny>(&json)
                .map_err(|error| invalid(format!("the stored payload {key:?} is not JSON: {error}")))?;
            // Most inputs are one pointer, and then need no second copy.
            if place.len() == input.trim().len() {
                return Ok((json, memory));
            }
            whole.reserve_exact(total.saturating_sub(whole.len()));
            whole.extend([&input[copied..place.start], &json]);
            copied = place.end;
        }
        Ok((whole + &input[copied..], memory))
    }
}

const GET: &str = "s3:GetObject";

pub(crate) fn describe(StoreError { action, error }: &StoreError, what: &str) -> String {
    format!("{action} on {what:?} failed: {error}. {}", error.advice(action))
}

fn invalid(cause: String) -> Failure {
    Failure::new(names::INVALID_INPUT, cause)
}

struct Pointer {
    key: String,
    /// In the input.
    place: Range<usize>,
}

/// Finds the pointers in `part` of `input`, in order. An input is untrusted, so one that points
/// elsewhere is left as it is.
fn find_pointers(
    input: &str,
    part: &str,
    bucket: &Bucket,
    depth: usize,
    found: &mut Vec<Pointer>,
) -> Result<(), Failure> {
    if !part.contains(POINTER_KEY) {
        return Ok(());
    }
    let too_much = || invalid(format!("an input may hold {MAX_POINTERS} pointers, at most {MAX_DEPTH} levels deep"));
    let (part, depth) =
        (part.trim(), depth.checked_sub(1).filter(|_| found.len() < MAX_POINTERS).ok_or_else(too_much)?);
    let fields = Fields::of(part);
    let url = fields.text(POINTER_KEY).filter(|_| fields.0.len() == 1);
    if let Some(key) = url.as_deref().and_then(|url| bucket.key_of(url)) {
        let start = part.as_ptr().addr() - input.as_ptr().addr();
        found.push(Pointer { key: key.to_owned(), place: start..start + part.len() });
        return Ok(());
    }
    let items: Vec<&RawValue> = serde_json::from_str(part).unwrap_or_default();
    let mut inner = fields.0.iter().map(|(_, value)| *value).chain(items.into_iter().map(RawValue::get));
    inner.try_for_each(|value| find_pointers(input, value, bucket, depth, found))
}
