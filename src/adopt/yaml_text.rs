//! Making a change in a YAML file's own text, so that its comments and all else stay as they are written.
//!
//! The text is edited by its indentation, at each line that has the right key. An edit counts only if the file then
//! reads as it should.

use serde_json::Value;

use super::change::Change;
use super::rendering::{Style, in_order};
use crate::check::document::plain_yaml;

pub(super) fn edit(text: &str, change: &Change) -> Result<String, String> {
    let line_end = ["\r\n", "\n", "\r"].into_iter().find(|end| text.contains(end)).unwrap_or("\n");
    let style = Style { has_tags: change.document.get("Resources").is_some(), ..Style::default() };
    let find_edit = |lines: &[String], key: &str, wanted: Value, edit: &dyn Fn(usize) -> Vec<String>| {
        let places = (0..lines.len()).filter(|place| key_of(&lines[*place]) == Some(key));
        let found =
            places.map(edit).find(|edited| plain_yaml(&(edited.join("\n") + "\n")).is_ok_and(|it| it == wanted));
        found.ok_or_else(|| {
            format!(
                "{key:?} can't be changed on its own, because it has a YAML anchor that is used elsewhere or is \
                 written inside braces. Write it out in block style with no anchor"
            )
        })
    };
    let lines = Vec::from_iter(text.replace(line_end, "\n").lines().map(str::to_owned));
    let mut lines =
        find_edit(&lines, change.name, change.result(false), &|at| with_new_state(&lines, at, change, &style))?;
    if let Some(seconds) = change.timeout {
        let with_timeout = |at: usize| {
            let entry = format!("{}TimeoutSeconds: {seconds}", " ".repeat(depth(&lines[at]).unwrap_or(0)));
            [&lines[..at], &[entry], &lines[at..]].concat()
        };
        lines = find_edit(&lines, "States", change.result(true), &with_timeout)?;
    }
    Ok(lines.join(line_end) + line_end)
}

/// `at` is the line with the state's name.
fn with_new_state(lines: &[String], at: usize, change: &Change, style: &Style) -> Vec<String> {
    let own_depth = depth(&lines[at]).unwrap_or(0);
    let inside = lines[at + 1..].iter().take_while(|line| depth(line).is_none_or(|it| it > own_depth)).count();
    // The comments before the next state are its own.
    let length = lines[at + 1..][..inside].iter().rposition(|line| depth(line).is_some()).map_or(0, |last| last + 1);
    let (body, after) = lines[at + 1..].split_at(length);

    let (name, rest) = split_key(&lines[at]).unwrap_or_default();
    let is_in_braces = rest.split('#').next().unwrap_or_default().contains(['{', '*']);
    let field_depth = body.iter().find_map(|line| depth(line)).filter(|_| !is_in_braces).unwrap_or(own_depth + 2);
    let written = if is_in_braces { Vec::new() } else { entries(body, field_depth) };
    let keys = Vec::from_iter(written.iter().map(|entry| entry.key));

    let mut edited = lines[..at].to_vec();
    edited.push(if is_in_braces { format!("{name}:") } else { lines[at].clone() });
    let indent = " ".repeat(field_depth);
    for (key, value) in in_order(&keys, &change.new_state) {
        let old = written.iter().find(|entry| entry.key == key);
        edited.extend(old.iter().flat_map(|entry| entry.comments).cloned());
        let parts = style.parts(value);
        match old.filter(|_| change.old_state()[key] == *value) {
            Some(entry) => edited.extend_from_slice(entry.lines),
            None if parts.is_empty() => edited.push(format!("{indent}{key}: {}", style.in_one_line(value))),
            None => {
                let dash = if value.is_array() { "- " } else { "" };
                edited.push(format!("{indent}{key}:"));
                edited.extend(parts.iter().map(|part| format!("{indent}  {dash}{part}")));
            }
        }
    }
    edited.extend_from_slice(after);
    edited
}

/// One field of the state, as it is written.
struct Entry<'a> {
    key: &'a str,
    /// With blank lines.
    comments: &'a [String],
    lines: &'a [String],
}

fn entries(mut body: &[String], field_depth: usize) -> Vec<Entry<'_>> {
    let mut entries = Vec::new();
    let begins_field =
        |line: &String| depth(line) == Some(field_depth) && !line.trim_start().starts_with(['-', ']', '}']);
    while let Some(first) = body.iter().rposition(begins_field) {
        let comments = body[..first].iter().rposition(|line| depth(line).is_some()).map_or(0, |last| last + 1);
        let key = key_of(&body[first]).unwrap_or_default();
        entries.insert(0, Entry { key, comments: &body[comments..first], lines: &body[first..] });
        body = &body[..comments];
    }
    entries
}

/// Its indentation, unless it is blank or a comment.
fn depth(line: &str) -> Option<usize> {
    let content = line.trim_start();
    (!content.is_empty() && !content.starts_with('#')).then_some(line.len() - content.len())
}

/// What stands before and after the colon that ends a line's key.
fn split_key(line: &str) -> Option<(&str, &str)> {
    let content = line.trim_start();
    let quoted = content.chars().next().filter(|it| ['"', '\''].contains(it)).and_then(|it| content[1..].find(it));
    let from = line.len() - content.len() + quoted.unwrap_or(0);
    let is_end = |(at, _): &(usize, &str)| *at >= from && line[at + 1..].chars().next().is_none_or(char::is_whitespace);
    let (colon, _) = line.match_indices(':').find(is_end)?;
    Some((&line[..colon], &line[colon + 1..]))
}

fn key_of(line: &str) -> Option<&str> {
    Some(split_key(line)?.0.trim().trim_matches(['"', '\'']))
}
