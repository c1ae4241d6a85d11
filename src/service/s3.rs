//! Large payloads through the AWS SDK.

use std::sync::Arc;

use aws_sdk_s3::Client;
use bytes::Bytes;

use super::{Call, Clients, Object, ObjectInfo, Sdk, ServiceError, ServiceFault, Store};

pub(crate) struct S3(Clients<Client>);

impl S3 {
    pub(crate) fn new(sdk: Arc<Sdk>) -> Self {
        Self(Clients::new(sdk, Client::new))
    }
}

impl Store for S3 {
    fn head<'a>(&'a self, object: Object<'a>) -> Call<'a, ObjectInfo> {
        let request = self.0.get(object.region).head_object().bucket(object.bucket).key(object.key);
        Box::pin(async move {
            let reply = request.send().await;
            // The reply to a HEAD has no body, and so no error code.
            if let Some(status @ (301 | 403 | 404)) =
                reply.as_ref().err().and_then(|error| Some(error.raw_response()?.status().as_u16()))
            {
                let fault = if status == 404 { ServiceFault::Rejected } else { ServiceFault::Permanent };
                return Err(ServiceError::new(fault, format!("HTTP status {status}")));
            }
            let reply = self.0.check(reply).await?;
            let is_text = reply.content_type.is_some_and(|kind| kind.starts_with("text/plain"));
            Ok(ObjectInfo { bytes: reply.content_length.and_then(|bytes| bytes.try_into().ok()).unwrap_or(0), is_text })
        })
    }

    fn get<'a>(&'a self, object: Object<'a>, max_bytes: usize) -> Call<'a, Vec<u8>> {
        let request = self.0.get(object.region).get_object().bucket(object.bucket).key(object.key);
        Box::pin(async move {
            let (mut body, mut bytes) = (self.0.check(request.send().await).await?.body, Vec::with_capacity(max_bytes));
            while let Some(chunk) =
                body.try_next().await.map_err(|_| ServiceError::no_reply("the download was interrupted"))?
            {
                if bytes.len() + chunk.len() > max_bytes {
                    return Err(ServiceError::new(ServiceFault::Refused, "the object grew while it was read"));
                }
                bytes.extend_from_slice(&chunk);
            }
            Ok(bytes)
        })
    }

    fn put<'a>(&'a self, object: Object<'a>, json: Bytes) -> Call<'a, ()> {
        let request = self
            .0
            .get(object.region)
            .put_object()
            .bucket(object.bucket)
            .key(object.key)
            .content_type("application/json");
        Box::pin(async move { self.0.check(request.body(json.into()).send().await.map(drop)).await })
    }
}
