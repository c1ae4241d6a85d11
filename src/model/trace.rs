//! The trace that a task belongs to.

/// The distributed trace that a task belongs to, read from a W3C `traceparent` or an X-Ray header in its input. See
/// [`Builder::trace_key`](crate::Builder::trace_key).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceContext {
    trace_id: u128,
    /// An X-Ray header may have none.
    parent_id: Option<u64>,
    is_sampled: bool,
}

fn hex(text: &str, digits: usize) -> Option<u128> {
    let is_hex = text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    u128::from_str_radix(text, 16).ok().filter(|_| is_hex)
}

impl TraceContext {
    /// Only numbers are kept, so nothing else of the input can reach a header or a log.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let field = |name: &str| text.split(';').find_map(|part| part.trim().strip_prefix(name));
        let (trace_id, parent_id, is_sampled) =
            match (field("Root=1-"), &Vec::from_iter(text.trim().split('-').take(4))[..]) {
                (Some(root), _) => (
                    hex(&root.replacen('-', "", 1), 32)?,
                    field("Parent=").and_then(|id| hex(id, 16)),
                    field("Sampled=") != Some("0"),
                ),
                (None, [version, trace, parent, flags]) if hex(version, 2)? != 0xff => {
                    (hex(trace, 32)?, Some(hex(parent, 16)?), hex(flags, 2)? & 1 == 1)
                }
                _ => return None,
            };
        (trace_id != 0).then(|| Self {
            trace_id,
            parent_id: parent_id.map(|id| id as u64).filter(|id| *id != 0),
            is_sampled,
        })
    }

    /// The trace's id, as 32 hexadecimal digits.
    pub fn trace_id(&self) -> String {
        format!("{:032x}", self.trace_id)
    }

    /// Formats the trace as a W3C `traceparent` header. That format needs a parent id, so one is made up if the input
    /// had none.
    pub fn traceparent(&self) -> String {
        let parent_id = self.parent_id.unwrap_or(self.trace_id as u64 | 1);
        format!("00-{}-{parent_id:016x}-{:02x}", self.trace_id(), u8::from(self.is_sampled))
    }

    /// Formats the trace as an `X-Amzn-Trace-Id` header.
    pub fn xray_header(&self) -> String {
        let (id, parent) = (self.trace_id(), self.parent_id.map(|id| format!(";Parent={id:016x}")).unwrap_or_default());
        format!("Root=1-{}-{}{parent};Sampled={}", &id[..8], &id[8..], u8::from(self.is_sampled))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_format_gives_both_and_anything_else_gives_none() {
        let w3c = "00-5759e988bd862e3fe1be46a994272793-53995c3f42cd8ad8-01";
        let xray = "Root=1-5759e988-bd862e3fe1be46a994272793;Parent=53995c3f42cd8ad8;Sampled=1";
        for text in [w3c, xray, &format!(" {}\r\n", w3c.to_uppercase()), &format!("{xray};Lineage=a:1")] {
            let trace = TraceContext::parse(text).unwrap();
            assert_eq!([trace.traceparent(), trace.xray_header()], [w3c, xray]);
        }
        for bad in
            ["", "Root=1-5759e988", &w3c[..50], &w3c.replace("5759", "+759"), &format!("00-{:032}-{:016}-01", 0, 1)]
        {
            assert_eq!(TraceContext::parse(bad), None, "{bad}");
        }
    }
}
