//! How inputs and groups are named in the table, without storing their text.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::{cut, sha256};

/// Room for a UUID.
const MAX_NAME_BYTES: usize = 40;

/// The first 16 hex digits of a text's SHA-256.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Digest(u64);

/// A group is known by the digest of its whole value. Its name is the start of that value, for people.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct GroupKey {
    pub(crate) digest: Digest,
    pub(crate) name: Arc<str>,
}

impl Digest {
    pub(crate) fn of(text: &str) -> Self {
        Self(u64::from_be_bytes(*sha256(text).first_chunk().expect("a hash should be longer than a digest")))
    }

    /// The last half, for lists that must be small. Use it only where mistaking one digest for another is safe.
    pub(crate) fn short(self) -> u32 {
        self.0 as u32
    }

    /// A stand-in for a digest of which only the last half is known.
    pub(crate) fn from_short(short: u32) -> Self {
        Self(short.into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::FromHex::from_hex(text).map(u64::from_be_bytes).map(Self)
    }
}

impl GroupKey {
    pub(crate) fn of(value: &str) -> Self {
        let name = if value.len() > MAX_NAME_BYTES { &format!("{}…", cut(value, MAX_NAME_BYTES - 3)) } else { value };
        Self { digest: Digest::of(value), name: name.into() }
    }
}
