//! Finding the pointers in an input, and putting their objects in their place.
//!
//! The input is read a level at a time and only where it has a pointer, so the rest of its text stays as it is.

use std::collections::{HashMap, HashSet};

use serde_json::json;
use serde_json::value::RawValue;
use tracing::warn;

use crate::handler::{Failure, names};
use crate::model::{Bucket, Fields};

/// The pointer that middy-store uses. It is stored data, and never changes.
pub(super) const POINTER_KEY: &str = "@middy-store";
const MAX_POINTERS: usize = 1_000;
const MAX_DEPTH: usize = 128;

/// The stored JSON by its object's key.
pub(super) type Loaded = HashMap<String, String>;

/// Whether the JSON may have a pointer. It is quick, and wrong only if the key's name stands in a string.
pub(super) fn may_have_pointer(json: &str) -> bool {
    json.contains(POINTER_KEY)
}

#[derive(Default)]
pub(super) struct Found {
    /// The key of each pointer under the prefix, as often as it is pointed to.
    pub(super) keys: Vec<String>,
    /// The text that their objects will take the place of.
    pub(super) pointer_bytes: usize,
    /// An input is untrusted, so the pointers to anywhere else are left as they are.
    pub(super) others: usize,
}

pub(super) fn find(json: &str, bucket: &Bucket) -> Result<Found, Failure> {
    let mut found = Found::default();
    find_within(json, bucket, 0, &mut found)?;
    Ok(found)
}

fn find_within(json: &str, bucket: &Bucket, depth: usize, found: &mut Found) -> Result<(), Failure> {
    if !may_have_pointer(json) {
        return Ok(());
    }
    if depth == MAX_DEPTH || found.keys.len() == MAX_POINTERS {
        let limits = format!("an input may hold up to {MAX_POINTERS} pointers, at most {MAX_DEPTH} levels deep");
        return Err(Failure::new(names::INVALID_INPUT, limits));
    }
    let fields = Fields::of(json);
    if fields.get(POINTER_KEY).is_some() {
        match key_of(&fields, bucket) {
            Some(key) if fields.0.len() == 1 => {
                found.keys.push(key);
                found.pointer_bytes += json.len();
                return Ok(());
            }
            Some(key) => found.keys.push(key),
            None => found.others += 1,
        }
    }
    values_of(json, &fields).into_iter().try_for_each(|value| find_within(value, bucket, depth + 1, found))
}

/// The key that an object points to, if that is under the prefix. middy-store writes the address in three ways.
fn key_of(object: &Fields, bucket: &Bucket) -> Option<String> {
    let url = match object.text(POINTER_KEY) {
        Some(arn) if arn.starts_with("arn:") => format!("s3://{}", arn.split_once(":s3:::")?.1),
        Some(url) => url,
        None => {
            let address = Fields::of(object.get(POINTER_KEY)?);
            if address.text("bucket")? != bucket.name {
                return None;
            }
            format!("s3://{}/{}", bucket.name, address.text("key")?)
        }
    };
    bucket.key_of(&url).map(str::to_owned)
}

/// An object's values or a list's items, in order. Each is a slice of `json`.
fn values_of<'a>(json: &'a str, fields: &Fields<'a>) -> Vec<&'a str> {
    if !fields.0.is_empty() {
        return fields.0.iter().map(|(_, value)| *value).collect();
    }
    let items: Vec<&RawValue> = serde_json::from_str(json).unwrap_or_default();
    items.into_iter().map(RawValue::get).collect()
}

/// The input with each loaded object in its pointer's place. `bytes` is about what that will take.
pub(super) fn replace(input: &str, bucket: &Bucket, mut loaded: Loaded, bytes: usize) -> String {
    let fields = Fields::of(input);
    // Most inputs are one pointer, and then need no second copy.
    if fields.0.len() == 1
        && let Some(stored) = key_of(&fields, bucket).and_then(|key| loaded.remove(&key))
    {
        return stored;
    }
    let mut writer = Writer { bucket, loaded: &loaded, text: String::with_capacity(bytes) };
    writer.write(input);
    writer.text
}

struct Writer<'a> {
    bucket: &'a Bucket,
    loaded: &'a Loaded,
    text: String,
}

impl Writer<'_> {
    fn write(&mut self, json: &str) {
        if !may_have_pointer(json) {
            return self.text.push_str(json);
        }
        let fields = Fields::of(json);
        match key_of(&fields, self.bucket).and_then(|key| self.loaded.get(&key)) {
            Some(stored) if fields.0.len() == 1 => self.text.push_str(stored),
            Some(stored) if stored.trim_start().starts_with('{') => self.write_overlaid(stored, &fields),
            Some(_) => {
                warn!(
                    "a pointer is not loaded, because it has other keys beside it and the stored payload is not a JSON \
                     object that they could be merged into"
                );
                self.write_around_values(json, &fields);
            }
            None => self.write_around_values(json, &fields),
        }
    }

    fn write_around_values(&mut self, json: &str, fields: &Fields) {
        let mut copied = 0;
        for value in values_of(json, fields) {
            let start = value.as_ptr().addr() - json.as_ptr().addr();
            self.text.push_str(&json[copied..start]);
            self.write(value);
            copied = start + value.len();
        }
        self.text.push_str(&json[copied..]);
    }

    /// The stored object, with the keys that stand beside its pointer laid over it.
    fn write_overlaid(&mut self, stored: &str, pointer: &Fields) {
        let overlay = Vec::from_iter(pointer.0.iter().filter(|(name, _)| name != POINTER_KEY));
        let overlaid_names: HashSet<&String> = overlay.iter().map(|(name, _)| name).collect();
        self.text.push('{');
        for (name, value) in Fields::of(stored).0.iter().filter(|(name, _)| !overlaid_names.contains(name)) {
            self.write_name(name);
            self.text.push_str(value);
        }
        for (name, value) in overlay {
            self.write_name(name);
            self.write(value);
        }
        self.text.push('}');
    }

    fn write_name(&mut self, name: &str) {
        if !self.text.ends_with('{') {
            self.text.push(',');
        }
        self.text.push_str(&json!(name).to_string());
        self.text.push(':');
    }
}
