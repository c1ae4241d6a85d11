//! The change that `adopt` makes to a definition, whether the file is JSON or YAML.

use serde_json::{Value, json};

/// What is to change in the file.
pub(super) struct Change<'a> {
    pub(super) document: &'a Value,
    /// JSON pointers into it.
    pub(super) definition: String,
    pub(super) state: String,
    pub(super) name: &'a str,
    pub(super) new_state: Value,
    /// For a machine that has none.
    pub(super) timeout: Option<u32>,
}

impl Change<'_> {
    pub(super) fn old_state(&self) -> &Value {
        self.document.pointer(&self.state).expect("the pointer should lead to the state")
    }

    /// The document as the new text must read.
    pub(super) fn result(&self, with_timeout: bool) -> Value {
        let mut result = self.document.clone();
        *result.pointer_mut(&self.state).expect("the pointer should lead to the state") = self.new_state.clone();
        if let Some((definition, seconds)) =
            result.pointer_mut(&self.definition).zip(self.timeout).filter(|_| with_timeout)
        {
            definition["TimeoutSeconds"] = json!(seconds);
        }
        result
    }
}
