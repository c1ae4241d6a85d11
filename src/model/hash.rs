//! The one hash that names inputs, jobs and stored outputs.

pub(crate) fn sha256(text: &str) -> [u8; 32] {
    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, text.as_bytes());
    hash.as_ref().try_into().expect("SHA-256 should have 32 bytes")
}
