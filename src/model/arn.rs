//! The ARNs of activities and state machines.

use std::fmt;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resource {
    Activity,
    StateMachine,
}

impl Resource {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Activity => "activity",
            Self::StateMachine => "stateMachine",
        }
    }

    /// The form of such an ARN, for messages.
    pub(crate) fn pattern(self) -> String {
        format!("arn:aws:states:REGION:ACCOUNT:{}:NAME", self.label())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Arn(Arc<str>);

impl Arn {
    pub(crate) fn parse(text: &str, resource: Resource) -> Option<Self> {
        let parts: Vec<_> = text.split(':').collect();
        let ["arn", partition, "states", region, account, label, name] = parts[..] else {
            return None;
        };
        let is_word = |part: &str| {
            !part.is_empty() && part.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
        };
        let well_formed = is_word(partition)
            && is_word(region)
            && account.len() == 12
            && account.bytes().all(|b| b.is_ascii_digit())
            && label == resource.label()
            && is_name(name);
        well_formed.then(|| Self(text.into()))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn region(&self) -> &str {
        self.0.split(':').nth(3).unwrap_or_default()
    }

    pub(crate) fn name(&self) -> &str {
        self.0.rsplit(':').next().unwrap_or_default()
    }

    /// Of a state machine: the ARN of its execution with this name.
    pub(crate) fn execution(&self, name: &str) -> String {
        format!("{}:{name}", self.0.replacen(":stateMachine:", ":execution:", 1))
    }

    pub(crate) fn is_called(&self, name_or_arn: &str) -> bool {
        name_or_arn == self.name() || name_or_arn == self.as_str()
    }
}

/// Whether Step Functions accepts this as the name of an activity, machine or execution.
pub(crate) fn is_name(name: &str) -> bool {
    let forbidden = |c: char| c.is_whitespace() || c.is_control() || "<>{}[]?*\"#%\\^|~`$&,;:/".contains(c);
    (1..=80).contains(&name.chars().count()) && !name.contains(forbidden)
}

impl fmt::Display for Arn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
