//! Links to AWS's console.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// An execution's name is the user's text. With all else encoded, it can't end the link or add to it.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b':').remove(b'-').remove(b'_').remove(b'.').remove(b'/');

/// There is none for a partition whose console we don't know.
pub(super) fn execution_url(arn: &str) -> Option<String> {
    let ["arn", partition, "states", region, ..] = Vec::from_iter(arn.split(':'))[..] else { return None };
    if !region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return None;
    }
    let host = match partition {
        "aws" => format!("{region}.console.aws.amazon.com"),
        "aws-cn" => format!("{region}.console.amazonaws.cn"),
        "aws-us-gov" => "console.amazonaws-us-gov.com".to_owned(),
        _ => return None,
    };
    let arn = utf8_percent_encode(arn, ENCODED);
    Some(format!("https://{host}/states/home?region={region}#/v2/executions/details/{arn}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text_in_the_link() {
        assert_eq!(
            execution_url("arn:aws:states:eu-west-1:123456789012:execution:shop/map:é'(a)=\u{202e}").unwrap(),
            "https://eu-west-1.console.aws.amazon.com/states/home?region=eu-west-1#/v2/executions/details/\
             arn:aws:states:eu-west-1:123456789012:execution:shop/map:%C3%A9%27%28a%29%3D%E2%80%AE"
        );
        assert_eq!(execution_url("arn:aws:states:example.com/:123456789012:execution:shop:a"), None);
        assert_eq!(execution_url("arn:aws-iso:states:us-iso-east-1:123456789012:execution:shop:a"), None);
    }
}
