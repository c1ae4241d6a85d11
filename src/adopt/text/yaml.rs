//! The tree of a YAML text, from its parser's events.

use serde_saphyr::granit_parser::{Event, Marker, Parser, ScalarStyle, Span, StructureStyle, Tag};

use super::tree::{Entry, Layout, Node, Shape};

/// The text has been read as a value before, which bounds its depth.
pub(super) fn tree(text: &str) -> Result<Node, String> {
    // An error ends the events early, which leaves the tree unfinished.
    let events = Parser::new_from_str(text).map_while(Result::ok).filter(|(event, _)| {
        use Event::*;
        matches!(
            event,
            Alias { .. }
                | Scalar { .. }
                | SequenceStart { .. }
                | SequenceEnd { .. }
                | MappingStart { .. }
                | MappingEnd { .. }
        )
    });
    let mut reader = Reader { text, events: events.peekable() };
    reader.node(0).map(|(node, _)| node).ok_or_else(|| "it can't be read as YAML".to_owned())
}

struct Reader<'a, Events: Iterator> {
    text: &'a str,
    events: std::iter::Peekable<Events>,
}

fn offset(marker: Marker) -> usize {
    marker.byte_offset().expect("a parser of a str should know byte offsets")
}

impl<'a, Events: Iterator<Item = (Event<'a>, Span)>> Reader<'a, Events> {
    /// The next value, which begins no sooner than `from`, and its text if it is a scalar.
    fn node(&mut self, from: usize) -> Option<(Node, String)> {
        let (event, span) = self.events.next()?;
        let (start, end) = (offset(span.start), offset(span.end));
        let layout = |style| if style == StructureStyle::Flow { Layout::Flow } else { Layout::Block };
        let (node, tag, text) = match event {
            Event::Scalar { value, style, tag, .. } => {
                let written = self.text[start..end].trim_end();
                // The parser puts a value that is left out wherever the next one begins.
                let is_plain = matches!(style, ScalarStyle::Plain { .. });
                let is_left_out = written.is_empty() || (is_plain && value.chars().next() != written.chars().next());
                let span = if is_left_out { from..from } else { start..start + written.len() };
                (Node::leaf(span, Shape::Scalar), tag, value.into_owned())
            }
            Event::SequenceStart { style, tag, .. } => {
                (self.collection(Shape::List(layout(style)), start, from)?, tag, String::new())
            }
            Event::MappingStart { style, tag, .. } => {
                (self.collection(Shape::Object(layout(style)), start, from)?, tag, String::new())
            }
            _ => (Node::leaf(start..end, Shape::Alias), None, String::new()),
        };
        Some((with_tag(node, tag.as_deref(), &span), text))
    }

    fn collection(&mut self, shape: Shape, start: usize, from: usize) -> Option<Node> {
        let mut node = Node::leaf(start..start, shape);
        // A list whose dashes are not indented starts after its first dash.
        let mut read_until = if node.is_block() { from } else { start };
        while !matches!(self.events.peek()?.0, Event::SequenceEnd { .. } | Event::MappingEnd { .. }) {
            let (key, key_span, after_key) = if node.is_list() {
                let dash = if node.is_block() { self.next_sign('-', read_until)? } else { read_until };
                (node.entries.len().to_string(), dash..dash + 1, dash + 1)
            } else {
                let (Node { span, .. }, key) = self.node(read_until)?;
                let has_colon = self.text[span.end..].trim_start().starts_with(':');
                (key, span.clone(), if has_colon { self.next_sign(':', span.end)? + 1 } else { span.end })
            };
            let (value, _) = self.node(after_key)?;
            read_until = value.span.end.max(after_key);
            node.entries.push(match shape {
                Shape::List(Layout::Flow) => {
                    Entry { key, key_span: value.span.start..value.span.start, after_key: value.span.start, value }
                }
                _ => Entry { key, key_span, after_key, value },
            });
        }
        let closing = offset(self.events.next()?.1.start);
        // An object of one field needs no braces inside a list's brackets.
        let has_brackets = !node.is_block() && self.text[start..].starts_with(['{', '[']);
        node.span = match node.entries.first() {
            Some(first) if !has_brackets => first.key_span.start..read_until,
            _ => start..closing + 1,
        };
        Some(node)
    }

    /// The position of the next `sign` that begins a word outside comments. Only tags and anchors can come before it.
    fn next_sign(&self, sign: char, mut at: usize) -> Option<usize> {
        loop {
            let rest = self.text[at..].trim_start();
            at = self.text.len() - rest.len();
            if rest.starts_with(sign) && !rest.starts_with("---") {
                return Some(at);
            }
            at += if rest.starts_with('#') { rest.find('\n')? } else { rest.find(char::is_whitespace)? };
        }
    }
}

fn with_tag(node: Node, tag: Option<&Tag>, span: &Span) -> Node {
    let Some((tag, written)) = tag.filter(|tag| tag.handle() == "!").zip(span.tag_span()) else { return node };
    let key_span = offset(written.start)..offset(written.end);
    let span = key_span.start..node.span.end.max(key_span.end);
    let entry = Entry { key: tag.suffix().to_owned(), after_key: key_span.end, key_span, value: node };
    Node { span, shape: Shape::Tag, entries: vec![entry] }
}
