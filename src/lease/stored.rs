//! The table, and what all its items have in common: a format's version, a revision, and the way to change one.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::service::{Call, CallFailed, Calls, ServiceError, ServiceFault};

pub(crate) const GET: &str = "dynamodb:GetItem";
pub(crate) const UPDATE: &str = "dynamodb:UpdateItem";
/// A later release may add attributes at the top without changing this, since a write keeps them.
const FORMAT: u64 = 1;
/// Well within DynamoDB's range, which is from 1e-130 to just under 1e126.
const SMALLEST_NUMBER: f64 = 1e-100;
const LARGEST_NUMBER: f64 = 1e100;
/// A write that came second waits for a random time up to a bound, which doubles between these.
const AFTER_A_CONFLICT: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(2)];

/// A DynamoDB item as plain JSON.
pub(crate) type Attributes = Map<String, Value>;

/// The narrow view of DynamoDB that leases and jobs need. Each call is one attempt with no timeout.
pub(crate) trait Table: Send + Sync {
    /// A consistent read. An item that doesn't exist has no attributes.
    fn get<'a>(&'a self, id: &'a str) -> Call<'a, Attributes>;

    /// Sets these attributes and leaves any others, if the item's `revision` is still this one (0
    /// for none). Returns the whole new item, or nothing if the condition failed.
    fn update<'a>(&'a self, id: &'a str, revision: u64, set: Attributes) -> Call<'a, Option<Attributes>>;

    /// Adds one to `wake_ups`, and returns the whole new item.
    fn count_wake_up<'a>(&'a self, id: &'a str) -> Call<'a, Attributes>;

    /// An item that doesn't exist is no error.
    fn delete<'a>(&'a self, id: &'a str) -> Call<'a, ()>;
}

/// A kind of item.
pub(crate) trait Stored: DeserializeOwned + Serialize {
    /// What to do about a damaged one.
    const REPAIR: &str;

    /// The attribute whose value no worker could have written, if there is one.
    fn impossible_attribute(&self) -> Option<&'static str> {
        None
    }
}

/// One that is changed after it is made.
pub(crate) trait Edited: Stored + Clone + PartialEq {
    fn revision(&self) -> u64;

    /// What a write of this item sets, on top of this revision.
    fn after(&self, revision: u64) -> Attributes {
        after(revision, self)
    }
}

/// An item that doesn't exist reads as one without attributes.
pub(crate) fn read<T: Stored>(attributes: Attributes) -> Result<T, ServiceError> {
    let id = attributes.get("id").and_then(Value::as_str).map(|id| format!(" {id}")).unwrap_or_default();
    let unreadable =
        |why: String| ServiceError::new(ServiceFault::Rejected, format!("the DynamoDB table's item{id} {why}"));
    let damaged = |place: &str| unreadable(format!("is damaged at {place}; {}", T::REPAIR));
    match attributes.get("format") {
        // The item doesn't exist, or has nothing but a count of wake-ups.
        None if !attributes.contains_key("revision") => {}
        Some(format) if *format == FORMAT => {}
        format => {
            let format = format.unwrap_or(&Value::Null);
            return Err(unreadable(format!(
                "has format {format}, but this version of the worker reads format {FORMAT}; upgrade this worker"
            )));
        }
    }
    let item: T = serde_path_to_error::deserialize(Value::Object(attributes))
        .map_err(|error| damaged(&error.path().to_string()))?;
    item.impossible_attribute().map_or(Ok(item), |attribute| Err(damaged(attribute)))
}

/// What a write of this item sets, on top of this revision.
pub(crate) fn after(revision: u64, item: &impl Stored) -> Attributes {
    let mut item = json!(item);
    keep_numbers_in_range(&mut item);
    let Value::Object(mut attributes) = item else { unreachable!("an item is a struct") };
    attributes.insert("format".to_owned(), json!(FORMAT));
    attributes.insert("revision".to_owned(), json!(revision + 1));
    attributes
}

/// A mean or a debt can shrink or grow without bound, and one such number would make DynamoDB refuse every write.
fn keep_numbers_in_range(value: &mut Value) {
    match value {
        Value::Number(number) => match number.as_f64().filter(|_| number.is_f64()) {
            Some(tiny) if tiny.abs() < SMALLEST_NUMBER => *value = json!(0.0),
            Some(huge) if huge.abs() > LARGEST_NUMBER => *value = json!(LARGEST_NUMBER.copysign(huge)),
            _ => {}
        },
        Value::Array(items) => items.iter_mut().for_each(keep_numbers_in_range),
        Value::Object(fields) => fields.values_mut().for_each(keep_numbers_in_range),
        _ => {}
    }
}

pub(crate) async fn get<S: Stored>(table: &dyn Table, id: &str, calls: Calls) -> Result<S, CallFailed> {
    read(calls.retry(GET, || table.get(id)).await?).map_err(|error| CallFailed { action: GET, error })
}

/// Changes an item, and returns it with what `change` returned for the version that stands. A write whose reply
/// is lost makes `change` meet its own result. With a `guess` at the item, the first try needs no read.
pub(crate) async fn edit<S: Edited, T>(
    table: &dyn Table,
    id: &str,
    calls: Calls,
    mut guess: Option<S>,
    mut change: impl FnMut(&mut S) -> T,
) -> Result<(S, T), CallFailed> {
    let [mut longest_wait, at_most] = AFTER_A_CONFLICT;
    loop {
        let is_guess = guess.is_some();
        let item = match guess.take() {
            Some(item) => item,
            None => get(table, id, calls).await?,
        };
        let mut wanted = item.clone();
        let result = change(&mut wanted);
        if wanted != item {
            let write = || table.update(id, item.revision(), wanted.after(item.revision()));
            if let Some(written) = calls.retry(UPDATE, write).await? {
                return Ok((read(written).map_err(|error| CallFailed { action: UPDATE, error })?, result));
            }
        } else if !is_guess {
            return Ok((item, result));
        }
        if !is_guess {
            let wait = longest_wait.mul_f64(fastrand::f64());
            tokio::time::sleep_until(calls.end.min(tokio::time::Instant::now() + wait)).await;
            longest_wait = at_most.min(longest_wait * 2);
        }
    }
}

/// Checks that a sample from tests/stored is read, and written again, with nothing lost.
#[cfg(test)]
#[track_caller]
pub(crate) fn assert_opens_whole<S: Edited>(sample: &str) {
    let mut sample: Attributes = serde_json::from_str(sample).unwrap();
    let item: S = read(sample.clone()).unwrap();
    sample.remove("id");
    assert_eq!(after(item.revision() - 1, &item), sample);
}
