//! Where large payloads are kept.

use std::fmt;

/// A bucket and a prefix in it, as in `s3://bucket/prefix`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Bucket {
    pub(crate) name: String,
    /// Empty, or ending in a slash.
    prefix: String,
}

/// A URL could be normalised on its way, and then mean another object.
fn is_plain(path: &str) -> bool {
    path.split('/').all(|segment| !matches!(segment, "" | "." | "..") && !segment.contains(char::is_control))
}

impl Bucket {
    pub(crate) const FORM: &str = "write it as s3://BUCKET or s3://BUCKET/PREFIX, with a valid bucket name";

    pub(crate) fn parse(url: &str) -> Option<Self> {
        let (_, place) = url.trim().split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("s3"))?;
        let (name, prefix) = place.trim_end_matches('/').split_once('/').unwrap_or((place.trim_end_matches('/'), ""));
        let is_name = (3..=63).contains(&name.len())
            && name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b".-".contains(&b));
        let ending = if prefix.is_empty() { "" } else { "/" };
        (is_name && (prefix.is_empty() || is_plain(prefix)))
            .then(|| Self { name: name.to_owned(), prefix: format!("{prefix}{ending}") })
    }

    /// The key that this URL names, if that lies under the prefix.
    pub(crate) fn key_of<'a>(&self, url: &'a str) -> Option<&'a str> {
        let key = url.strip_prefix("s3://")?.strip_prefix(&self.name)?.strip_prefix('/')?;
        (key.starts_with(&self.prefix) && is_plain(key)).then_some(key)
    }

    /// The URL of the object with this name.
    pub(crate) fn url(&self, name: impl fmt::Display) -> String {
        format!("s3://{}/{}{name}", self.name, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_segments_under_the_prefix_are_ours() {
        let bucket = Bucket::parse(" S3://shop/tasks/ ").unwrap();
        assert_eq!(bucket.key_of(&bucket.url("a/b")), Some("tasks/a/b"));
        for foreign in
            ["s3://shop/tasks2/a", "s3://shop/tasks", "s3://shop/tasks/", "s3://shop/tasks/../a", "s3://shop2/tasks/a"]
        {
            assert_eq!(bucket.key_of(foreign), None, "{foreign}");
        }
        assert!(["shop", "s3://Shop", "s3://shop/a//b"].iter().all(|url| Bucket::parse(url).is_none()));
    }
}
