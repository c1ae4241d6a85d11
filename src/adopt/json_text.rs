//! Making a change in a JSON file's own text, so that all else stays as it is written.

use std::ops::Range;

use super::change::Change;
use super::rendering::{Style, in_order};
use crate::check::document::{self, replace_bare_substitutions};
use crate::model::{Fields, json_at};

pub(super) fn edit(text: &str, change: &Change) -> Result<String, String> {
    let mut style = Style::default();
    // Plain JSON, with everything at the same place as in the text.
    let plain = replace_bare_substitutions(text, |written| {
        style.bare.push(written.to_owned());
        format!("\"{}\"", "_".repeat(written.len() - 2))
    });
    let place = |part: &str| -> Range<usize> {
        let start = part.as_ptr().addr() - plain.as_ptr().addr();
        start..start + part.len()
    };
    let has_a_key_twice = || "an object in it has the same key twice. Remove one of the two".to_owned();
    let find = |pointer| json_at(plain.trim(), pointer).ok_or_else(has_a_key_twice);
    let (state, definition) = (find(&change.state)?, find(&change.definition)?);

    let Fields(written) = Fields::of(state);
    let keys = Vec::from_iter(written.iter().map(|(key, _)| key.as_str()));
    let before_field = before_first_field(state);
    // One level further in, if the state takes several lines.
    let before_part = if before_field.contains('\n') { format!("{before_field}  ") } else { before_field.to_owned() };
    let mut entries = Vec::new();
    for (key, value) in in_order(&keys, &change.new_state) {
        let unchanged = written.iter().find(|(old, _)| old == key && change.old_state()[key] == *value);
        let parts = style.parts(value).join(&format!(",{before_part}"));
        let value = match unchanged {
            Some((_, old)) => text[place(old)].to_owned(),
            None if parts.is_empty() => style.in_one_line(value),
            None if value.is_array() => format!("[{before_part}{parts}{before_field}]"),
            None => format!("{{{before_part}{parts}{before_field}}}"),
        };
        entries.push(format!("{before_field}{}: {value}", serde_json::Value::from(key.as_str())));
    }
    let inside = &state[1..state.len() - 1];
    let mut edited = text.to_owned();
    edited.replace_range(place(inside.trim_end()), &entries.join(","));
    if let Some(seconds) = change.timeout {
        let entry = format!("{}\"TimeoutSeconds\": {seconds},", before_first_field(definition));
        edited.insert_str(place(definition).start + 1, &entry);
    }
    if document::json(&edited)? == change.result(true) { Ok(edited) } else { Err(has_a_key_twice()) }
}

/// The white space after an object's brace.
fn before_first_field(object: &str) -> &str {
    &object[1..object.len() - object[1..].trim_start().len()]
}
