//! The HTTP client for Lambda's Invoke. It differs from the SDK's own in three ways.
//!
//! - It speaks HTTP/1.1 only, so each call has a connection to itself. Over HTTP/2, calls past the server's
//!   limit on streams wait unseen in the client, and one that was never sent looks like one that ran.
//! - TCP keepalive is on. A call is silent while its function runs, and a NAT gateway forgets a connection
//!   after 350 silent seconds.
//! - A reply's body stays unread until the worker has memory for it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aws_smithy_runtime_api::client::http::{self, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use futures_util::future::BoxFuture;
use hyper::Uri;
use hyper::header::CONTENT_LENGTH;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

const KEEPALIVE: Duration = Duration::from_secs(60);
/// A call on a connection that the server has just closed can't be told from one that ran, so none is kept for long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
/// A connection keeps its buffer after a large reply. At hyper's own bound of 408 KiB, 64 of them crowd a small function.
const BUFFER_BYTES: usize = 32 * 1024;

/// Put in a request's extensions. It is called with the length of the reply's body, if that is known,
/// and the body is read once it completes.
#[derive(Clone)]
pub(crate) struct MakeRoom(pub(crate) Arc<dyn Fn(Option<usize>) -> BoxFuture<'static, ()> + Send + Sync>);

/// Opens a connection to a host, directly or through a proxy.
type Transport = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

#[derive(Clone, Debug)]
struct Connections(Client<HttpsConnector<Transport>, SdkBody>);

pub(super) fn new() -> SharedHttpClient {
    let connections = OnceLock::new();
    http::http_client_fn(move |settings, _| {
        SharedHttpConnector::new(connections.get_or_init(|| Connections::new(settings.connect_timeout())).clone())
    })
}

impl Connections {
    fn new(connect_timeout: Option<Duration>) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_connect_timeout(connect_timeout);
        let tls = tls_config();
        let to_proxy = with_tls(tls.clone(), tcp.clone());
        let proxies = Arc::new(Matcher::from_env());
        let transport = tower::service_fn(move |host: Uri| {
            let (proxy, to_proxy, tcp) = (proxies.intercept(&host), to_proxy.clone(), tcp.clone());
            async move {
                let Some(proxy) = proxy else { return Ok(MaybeHttpsStream::Http(tcp.oneshot(host).await?)) };
                let mut tunnel = Tunnel::new(proxy.uri().clone(), to_proxy);
                if let Some(credentials) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(credentials.clone());
                }
                Ok::<_, BoxError>(tunnel.oneshot(host).await?)
            }
        });
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_TIMEOUT).http1_max_buf_size(BUFFER_BYTES);
        Self(builder.build(with_tls(tls, Transport::new(transport))))
    }

    async fn send(self, request: HttpRequest) -> Result<HttpResponse, BoxError> {
        let make_room = request.extension::<MakeRoom>().cloned();
        let reply = self.0.request(request.try_into_http1x()?).await?;
        if let Some(MakeRoom(make_room)) = make_room {
            let length = reply.headers().get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
            make_room(length).await;
        }
        Ok(reply.map(SdkBody::from_body_1_x).try_into()?)
    }
}

impl http::HttpConnector for Connections {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let sending = self.clone().send(request);
        HttpConnectorFuture::new(async { sending.await.map_err(ConnectorError::io) })
    }
}

/// It trusts what the SDK's client trusts. Without any certificate, each call fails with a message that says so.
fn tls_config() -> rustls::ClientConfig {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .expect("the default provider has the default versions")
        .with_root_certificates(roots)
        .with_no_client_auth()
}

fn with_tls<C>(tls: rustls::ClientConfig, connector: C) -> HttpsConnector<C> {
    HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().wrap_connector(connector)
}
