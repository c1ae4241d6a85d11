//! What all items in the table have in common: a format's version, and a revision.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Attributes;
use crate::service::{ServiceError, ServiceFault};

/// A later release may add attributes at the top without changing this, since a write keeps them.
const FORMAT: u64 = 1;

/// An item that doesn't exist reads as one without attributes.
pub(crate) fn read<T: DeserializeOwned>(attributes: Attributes) -> Result<T, ServiceError> {
    let id = attributes.get("id").and_then(Value::as_str).map(|id| format!(" {id}")).unwrap_or_default();
    let unreadable = |why: String| ServiceError::new(ServiceFault::Rejected, format!("the table's item{id} {why}"));
    match attributes.get("format") {
        // A wake-up may have made the item, with nothing but its count.
        None if !attributes.contains_key("revision") => {}
        Some(format) if *format == FORMAT => {}
        format => {
            let format = format.unwrap_or(&Value::Null);
            return Err(unreadable(format!(
                "has format {format}, and this release reads {FORMAT}; upgrade this worker"
            )));
        }
    }
    serde_path_to_error::deserialize(Value::Object(attributes))
        .map_err(|error| unreadable(format!("is damaged at {}; stop the workers and delete it", error.path())))
}

/// What a write of this item sets, on top of this revision.
pub(crate) fn after(revision: u64, item: &impl Serialize) -> Attributes {
    let Value::Object(mut attributes) = json!(item) else { unreachable!("an item is a struct") };
    attributes.insert("format".to_owned(), json!(FORMAT));
    attributes.insert("revision".to_owned(), json!(revision + 1));
    attributes
}
