//! Reading and writing the objects under one prefix, with timeouts and retries.

use std::time::Duration;

use bytes::Bytes;
use serde_json::json;
use tokio::time::Instant;

use super::pointers::POINTER_KEY;
use crate::model::{Bucket, MAX_PAYLOAD_BYTES, MAX_STORED_BYTES, sha256};
use crate::service::{Call, Object, ObjectInfo, Outage, ServiceError, Store, within};

const ATTEMPTS: u32 = 3;
/// What a call may take before its first byte.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The slowest transfer that is waited for. It leaves the largest object two minutes, for a slow CPU.
const LEAST_BYTES_PER_SECOND: u64 = 450_000;

pub(crate) struct Payloads<'a> {
    pub(crate) store: &'a dyn Store,
    pub(crate) bucket: &'a Bucket,
    pub(crate) region: &'a str,
}

#[derive(Debug, thiserror::Error)]
#[error("{action} on {place:?} failed: {error}. {}", error.advice(action))]
pub(crate) struct StoreError {
    action: &'static str,
    place: String,
    pub(super) error: ServiceError,
}

impl Payloads<'_> {
    fn object<'a>(&'a self, key: &'a str) -> Object<'a> {
        Object { region: self.region, bucket: &self.bucket.name, key }
    }

    pub(super) async fn head(&self, key: &str) -> Result<ObjectInfo, StoreError> {
        let result = attempt(0, || self.store.head(self.object(key))).await;
        result.map_err(|error| StoreError { action: "s3:GetObject", place: key.to_owned(), error })
    }

    /// It shares the network with the other downloads of its input, which have `all_bytes` with it.
    pub(super) async fn get(&self, key: &str, bytes: usize, all_bytes: usize) -> Result<Vec<u8>, StoreError> {
        let result = attempt(all_bytes, || self.store.get(self.object(key), bytes)).await;
        result.map_err(|error| StoreError { action: "s3:GetObject", place: key.to_owned(), error })
    }

    /// The output, or a pointer to it if it is too large for Step Functions. One that is too large
    /// for S3 as well is left to fail as such.
    pub(crate) async fn offload(&self, output: String) -> Result<String, StoreError> {
        if !is_for_s3(&output) {
            return Ok(output);
        }
        // Under its hash, a retry writes the same object again.
        let url = self.bucket.url(hex::encode(sha256(&output)));
        let key = self.bucket.key_of(&url).unwrap_or_default();
        let body = Bytes::from(output);
        // Other uploads share the network, so each gets the time of the largest.
        let stored = attempt(MAX_STORED_BYTES, || self.store.put(self.object(key), body.clone())).await;
        stored.map_err(|error| StoreError { action: "s3:PutObject", place: self.bucket.url(""), error })?;
        Ok(json!({POINTER_KEY: url}).to_string())
    }
}

pub(super) fn is_for_s3(output: &str) -> bool {
    output.len() > MAX_PAYLOAD_BYTES && output.len() <= MAX_STORED_BYTES
}

async fn attempt<'a, T>(bytes: usize, call: impl Fn() -> Call<'a, T>) -> Result<T, ServiceError> {
    let timeout = CALL_TIMEOUT + Duration::from_secs(bytes as u64 / LEAST_BYTES_PER_SECOND);
    let mut outage = None;
    for _ in 1..ATTEMPTS {
        match within(timeout, call()).await {
            Err(error) if error.is_transient() => {
                tokio::time::sleep(Outage::note(&mut outage, error, Instant::now()).pause()).await;
            }
            result => return result,
        }
    }
    within(timeout, call()).await
}
