//! Which group a task is in.

use std::sync::Once;

use tracing::warn;

use crate::config::ActivitySpec;
use crate::config::settings::GROUP_KEY;
use crate::lease::GroupKey;
use crate::model::{json_at, scalar_text};

/// Inputs that have no text, number or boolean at the key share the group whose value is empty.
pub(super) fn of(spec: &ActivitySpec, input: &str, warned: &Once) -> Option<GroupKey> {
    let key = &spec.groups.as_ref()?.key;
    let value = json_at(input, key).and_then(scalar_text).unwrap_or_else(|| {
        warned.call_once(|| {
            warn!(
                activity = spec.name,
                "an input has no text or number at {key:?}, so it and all other such inputs share one group. Check \
                 {GROUP_KEY}"
            );
        });
        String::new()
    });
    Some(GroupKey::of(&value))
}
