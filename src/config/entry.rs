//! One activity and the settings that were written for it alone, before they are parsed.

use super::settings::{RELEASE_ARN, Settings};
use crate::model::Arn;

pub(super) struct Entry {
    pub(super) arn: Arn,
    pub(super) name: String,
    /// How messages refer to it.
    pub(super) label: String,
    /// By variable name.
    pub(super) settings: Settings,
}

impl Entry {
    pub(super) fn new(arn: Arn) -> Self {
        Self {
            name: arn.name().to_owned(),
            label: format!("activity {:?}", arn.name()),
            arn,
            settings: Settings::new(),
        }
    }

    pub(super) fn release_machine(&self) -> Option<&String> {
        self.settings.get(RELEASE_ARN.variable())
    }
}
