//! The change that `adopt` makes to a definition, whether the file is JSON or YAML.

use serde_json::{Value, json};

/// One state's replacement, and where it goes in the file.
pub(super) struct Change<'a> {
    pub(super) document: &'a Value,
    /// This and `state` are JSON pointers into `document`.
    pub(super) definition: String,
    pub(super) state: String,
    pub(super) name: &'a str,
    pub(super) new_state: Value,
    /// The `TimeoutSeconds` to add, if the state machine has none.
    pub(super) timeout: Option<u32>,
}

impl Change<'_> {
    pub(super) fn old_state(&self) -> &Value {
        self.document.pointer(&self.state).expect("the pointer should lead to the state")
    }

    /// What the edited text must parse to. The editors compare with this to verify their work.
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
