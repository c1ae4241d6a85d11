//! Writing a changed field. Its parts go on a line each, and what is in those is JSON, which YAML reads too.

use serde_json::Value;

use crate::check::cloudformation::intrinsic;

/// The order in which people usually write a rule's keys. Other keys follow alphabetically.
const FIRST_KEYS: [&str; 3] = ["Comment", "ErrorEquals", "IntervalSeconds"];

#[derive(Default)]
pub(super) struct Style {
    /// The `${…}` that the file has outside quotes.
    pub(super) bare: Vec<String>,
    /// In a YAML template, `!GetAtt` and the like.
    pub(super) has_tags: bool,
}

impl Style {
    /// A list's items or an object's entries, unless it is written as one.
    pub(super) fn parts(&self, value: &Value) -> Vec<String> {
        match value {
            Value::Array(items) => items.iter().map(|item| self.in_one_line(item)).collect(),
            Value::Object(fields) if self.tag(value).is_none() => {
                let mut fields = Vec::from_iter(fields);
                fields.sort_by_key(|(key, _)| FIRST_KEYS.iter().position(|first| first == key).unwrap_or(usize::MAX));
                fields
                    .iter()
                    .map(|(key, it)| format!("{}: {}", Value::from(key.as_str()), self.in_one_line(it)))
                    .collect()
            }
            _ => Vec::new(),
        }
    }

    pub(super) fn in_one_line(&self, value: &Value) -> String {
        match (value, self.tag(value)) {
            (_, Some((name, argument))) => format!("!{name} {}", self.in_one_line(argument)),
            (Value::String(text), _) if self.bare.contains(text) => text.clone(),
            (Value::Array(_), _) => format!("[{}]", self.parts(value).join(", ")),
            (Value::Object(_), _) => format!("{{{}}}", self.parts(value).join(", ")),
            _ => value.to_string(),
        }
    }

    /// `Ref` and the names with `Fn::` are right as keys.
    fn tag<'a>(&self, value: &'a Value) -> Option<(&'a str, &'a Value)> {
        intrinsic(value).filter(|(name, _)| self.has_tags && *name != "Ref" && value.get(name).is_some())
    }
}

/// The new state's fields: those that the text has, in its order, and then the others.
pub(super) fn in_order<'a>(written: &[&str], state: &'a Value) -> Vec<(&'a String, &'a Value)> {
    let mut fields = Vec::from_iter(state.as_object().into_iter().flatten());
    fields.sort_by_key(|(key, _)| written.iter().position(|old| old == key).unwrap_or(usize::MAX));
    fields
}
