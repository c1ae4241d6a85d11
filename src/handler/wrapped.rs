//! Turns any error into a failure. It finds a `Failure` or a `NamedError` inside the error, however deeply anyhow,
//! thiserror or a box has wrapped it.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::error::Error;

use parking_lot::RwLock;

use super::failure::displayed_during;
use super::named::NameAndRetry;
use super::{Failure, NamedError, Nature, names};
use crate::model::chain;

type Link = dyn Error + 'static;
type AsNamed = fn(&Link) -> Option<&dyn NamedError>;

/// The registered `NamedError` types. A `dyn Error` can be downcast only to a concrete type, so each is tried in order.
/// A type behaves the same for every worker, so one list serves the whole process.
static NAMED_TYPES: RwLock<BTreeMap<TypeId, AsNamed>> = RwLock::new(BTreeMap::new());

pub(crate) fn register_error_type<E: NamedError + 'static>() {
    NAMED_TYPES.write().insert(TypeId::of::<E>(), |link| Some(link.downcast_ref::<E>()?));
}

impl Failure {
    /// Converts a `Box<dyn Error + Send + Sync>`, which is the one kind of error that `?` can't turn into a failure.
    pub fn from_boxed(error: Box<dyn Error + Send + Sync>) -> Self {
        failure_in(&*error)
    }
}

impl<E: Into<Box<dyn Error>>> From<E> for Failure {
    fn from(error: E) -> Self {
        failure_in(&*error.into())
    }
}

/// Picks the failure that stands for `error`. A throttle anywhere in the chain wins. Next comes a `Failure` or a
/// request for a retry, and last the outermost `NamedError`.
pub(super) fn failure_in(error: &Link) -> Failure {
    let (cause, displayed) = displayed_during(|| chain(error));

    let plain = Failure::new(names::TASK_FAILED, cause);
    let types = Vec::from_iter(NAMED_TYPES.read().values().copied());
    let links = std::iter::successors(Some(error), |link| (*link).source());
    let named = links.filter_map(|link| types.iter().find_map(|as_named| as_named(link)));
    let named = named.map(|error| NameAndRetry::of(error).apply_to(plain.clone()));
    let (retried, only_named): (Vec<_>, Vec<_>) = named.partition(|failure| failure.error() == names::RETRYABLE);

    let mut found = Vec::from_iter(displayed.into_iter().chain(retried).chain(only_named));
    found.retain(|failure| *failure != plain);
    found.into_iter().min_by_key(|failure| !matches!(failure.nature(), Nature::Throttled { .. })).unwrap_or(plain)
}
