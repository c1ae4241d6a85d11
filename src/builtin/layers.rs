//! Middleware around a task, as tower's layers.

use std::fmt;
use std::sync::Arc;
use std::task::Poll;

use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, Service, ServiceExt};

use crate::handler::{Answer, BoxFuture, Context, Failure, Handler, Reply};

/// A task on its way to the handler, as middleware sees it.
#[derive(Clone)]
#[non_exhaustive]
pub struct TaskRequest {
    /// The input as JSON text. Middleware may change it.
    pub input: String,
    /// The same context that the handler gets.
    pub context: Context,
}

/// The service that a [layer](crate::Builder::layer) wraps: the handler, together with any layers inside that one.
///
/// It responds with the task's output as JSON text. Its error is a boxed [`Failure`], which you can
/// unbox with [`Failure::from_boxed`].
#[derive(Clone, Debug)]
pub struct TaskService(BoxCloneSyncService<TaskRequest, Reply<String>, BoxError>);

impl Service<TaskRequest> for TaskService {
    type Response = Reply<String>;
    type Error = BoxError;
    type Future = std::pin::Pin<Box<dyn Future<Output = Result<Reply<String>, BoxError>> + Send>>;

    fn poll_ready(&mut self, context: &mut std::task::Context<'_>) -> Poll<Result<(), BoxError>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, task: TaskRequest) -> Self::Future {
        self.0.call(task)
    }
}

pub(crate) type BoxLayer = Arc<dyn Fn(TaskService) -> TaskService + Send + Sync>;

pub(crate) fn boxed<L>(layer: L) -> BoxLayer
where
    L: Layer<TaskService> + Send + Sync + 'static,
    L::Service: Service<TaskRequest, Response = Reply<String>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
{
    Arc::new(move |inner| TaskService(BoxCloneSyncService::new(layer.layer(inner).map_err(Into::into))))
}

/// The first layer is the outermost.
pub(crate) fn wrap(inner: Arc<dyn Handler>, layers: &[BoxLayer]) -> Arc<dyn Handler> {
    let handler = inner.clone();
    let innermost = tower::service_fn(move |task: TaskRequest| {
        let handler = handler.clone();
        async move { handler.call(task.input, task.context).await.map_err(Failure::into_boxed) }
    });
    let service =
        layers.iter().rfold(TaskService(BoxCloneSyncService::new(innermost)), |service, layer| layer(service));
    Arc::new(Layered { inner, service })
}

struct Layered {
    inner: Arc<dyn Handler>,
    service: TaskService,
}

impl Handler for Layered {
    fn call(&self, input: String, context: Context) -> BoxFuture<Answer> {
        let answering = self.service.clone().oneshot(TaskRequest { input, context });
        Box::pin(async { answering.await.map_err(Failure::from_boxed) })
    }

    fn inner(&self) -> Option<&dyn Handler> {
        Some(&*self.inner)
    }
}

/// The input is payload, which stays out of logs.
impl fmt::Debug for TaskRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TaskRequest").field("context", &self.context).finish_non_exhaustive()
    }
}
