//! The sizes that Step Functions accepts.

pub(crate) const MAX_PAYLOAD_BYTES: usize = 262_144;
pub(crate) const MAX_ERROR_BYTES: usize = 256;
pub(crate) const MAX_CAUSE_BYTES: usize = 32_768;
pub(crate) const MAX_WORKER_NAME_BYTES: usize = 80;
pub(crate) const MAX_TOKEN_BYTES: usize = 2_048;

/// The longest start of `text` that fits in `bytes` and ends on a character boundary.
pub(crate) fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}
