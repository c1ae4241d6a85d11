//! What all the tasks of one activity run with.

use std::sync::{Arc, Once};

use tokio::runtime::Handle;

use super::hooks::Hooks;
use super::report::Recipient;
use crate::handler::{Handler, Scope};
use crate::model::{Error, TaskToken};
use crate::service::Service;

/// Runs the tasks of one activity.
#[derive(Clone)]
pub(crate) struct TaskRunner {
    pub(crate) scope: Arc<Scope>,
    pub(crate) handler: Arc<dyn Handler>,
    /// Handlers run apart from the worker's I/O, so that one that blocks can't hold up a heartbeat.
    pub(crate) handler_runtime: Handle,
    pub(crate) service: Arc<dyn Service>,
    pub(crate) hooks: Hooks,
    pub(crate) warned_of_no_group: Arc<Once>,
    /// Takes an error that would hit every task, while the task that met it is still running.
    pub(crate) stop_claiming: Arc<dyn Fn(Error) + Send + Sync>,
}

impl TaskRunner {
    pub(crate) fn recipient<'a>(&'a self, token: &'a TaskToken) -> Recipient<'a> {
        let region = self.scope.spec.arn.region();
        Recipient { service: &*self.service, region, token, lifetime: self.scope.deadlines.lifetime }
    }
}
