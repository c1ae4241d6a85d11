//! Reading JSON strings that are no valid Unicode.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Visitor};

/// Reads a JSON string, with U+FFFD in place of a lone surrogate. JSON allows those, and `String` doesn't.
pub(crate) struct LossyText;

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
