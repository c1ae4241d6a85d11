//! Reading JSON a level at a time, so that what is none of our business can't get in the way.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// An object's keys, each with its value as JSON text.
#[derive(Default)]
pub(crate) struct Fields<'a>(pub(crate) Vec<(String, &'a str)>);

impl<'a> Fields<'a> {
    /// Anything but an object has none. An object that is cut short has those before the cut.
    pub(crate) fn of(json: &'a str) -> Self {
        let mut fields = Self::default();
        let _ = serde_json::Deserializer::from_str(json).deserialize_map(&mut fields);
        fields
    }

    pub(crate) fn get(&self, name: &str) -> Option<&'a str> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| *value)
    }

    /// The value, if it is a string.
    pub(crate) fn text(&self, name: &str) -> Option<String> {
        LossyText.deserialize(&mut serde_json::Deserializer::from_str(self.get(name)?)).ok()
    }
}

/// The value at a JSON pointer, as JSON text. A large document is never held as a tree.
pub(crate) fn json_at<'a>(mut json: &'a str, pointer: &str) -> Option<&'a str> {
    for step in pointer.split('/').skip(1) {
        json = match serde_json::from_str::<Vec<&RawValue>>(json) {
            Ok(items) => items.get(step.parse::<usize>().ok()?)?.get(),
            Err(_) => Fields::of(json).get(&step.replace("~1", "/").replace("~0", "~"))?,
        };
    }
    Some(json)
}

/// A string without its quotes, or a number or a boolean as it is written, with all its digits.
pub(crate) fn scalar_text(json: &str) -> Option<String> {
    match json.trim() {
        text if text.starts_with('"') => LossyText.deserialize(&mut serde_json::Deserializer::from_str(text)).ok(),
        text if text.starts_with(['{', '[']) || text == "null" => None,
        text => Some(text.to_owned()),
    }
}

impl<'a> Visitor<'a> for &mut Fields<'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key_seed(LossyText)? {
            self.0.push((key, map.next_value::<&RawValue>()?.get()));
        }
        Ok(())
    }
}

/// Reads a JSON string, with U+FFFD in place of a lone surrogate. JSON allows those, and `String` doesn't.
struct LossyText;

impl<'de> DeserializeSeed<'de> for LossyText {
    type Value = String;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<String, D::Error> {
        deserializer.deserialize_bytes(self)
    }
}

impl Visitor<'_> for LossyText {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }
}
