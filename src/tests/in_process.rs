//! Connects the real SDK to the stand-in without a socket, so that it works on a paused clock.

use aws_config::{BehaviorVersion, SdkConfig};
use aws_sdk_sfn::config::{Credentials, RuntimeComponents, SharedCredentialsProvider};
use aws_smithy_runtime_api::client::http::{
    HttpClient, HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpConnector,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_types::body::SdkBody;

use crate::stand_in::{StandIn, http};

#[derive(Clone)]
struct InProcess(StandIn);

pub(super) fn sdk_config(stand_in: &StandIn) -> SdkConfig {
    let credentials = SharedCredentialsProvider::new(Credentials::new("local", "local", None, None, "test"));
    let config = SdkConfig::builder().behavior_version(BehaviorVersion::latest()).endpoint_url("http://127.0.0.1");
    config.credentials_provider(credentials).http_client(InProcess(stand_in.clone())).build()
}

impl HttpClient for InProcess {
    fn http_connector(&self, _: &HttpConnectorSettings, _: &RuntimeComponents) -> SharedHttpConnector {
        SharedHttpConnector::new(self.clone())
    }
}

impl HttpConnector for InProcess {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let stand_in = self.0.clone();
        HttpConnectorFuture::new(async move {
            let (target, body) = (request.headers().get(http::TARGET).unwrap(), request.body().bytes().unwrap());
            let response = http::response_of(http::call(&stand_in, target, body).await);
            Ok(HttpResponse::try_from(response.map(SdkBody::from)).unwrap())
        })
    }
}

impl std::fmt::Debug for InProcess {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("InProcess")
    }
}
