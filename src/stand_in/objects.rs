//! S3 in the stand-in. Every bucket exists, and holds JSON.

use std::sync::Arc;

use bytes::Bytes;

use super::StandIn;
use crate::service::{Call, Object, ObjectInfo, ServiceError, Store};

impl StandIn {
    fn object(&self, object: Object<'_>) -> Result<Arc<str>, ServiceError> {
        let found = self.with(|model, _| model.objects.get(&format!("{}/{}", object.bucket, object.key)).cloned());
        found.ok_or_else(|| ServiceError::refused(404, "NoSuchKey", ""))
    }
}

impl Store for StandIn {
    fn head<'a>(&'a self, object: Object<'a>) -> Call<'a, ObjectInfo> {
        Box::pin(async move { Ok(ObjectInfo { bytes: self.object(object)?.len(), is_text: false }) })
    }

    fn get<'a>(&'a self, object: Object<'a>, _: usize) -> Call<'a, Vec<u8>> {
        Box::pin(async move { Ok(self.object(object)?.as_bytes().to_vec()) })
    }

    fn put<'a>(&'a self, object: Object<'a>, json: Bytes) -> Call<'a, ()> {
        self.with(|model, _| {
            model.objects.insert(format!("{}/{}", object.bucket, object.key), String::from_utf8_lossy(&json).into())
        });
        Box::pin(async { Ok(()) })
    }
}
