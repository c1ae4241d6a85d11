//! Pointing a program's builder at the stand-in, for the test kit and for `demo` and `local`.

use super::arn;
use super::refusal::Refusal;
use crate::config::settings::{ACTIVITIES, ACTIVITY_ARN};
use crate::model::{Arn, Resource};
use crate::worker::Builder;

/// Unless its settings list activities, makes one for each that its code names. Its default handler gets the first,
/// which is called `default_name`.
pub(crate) fn with_own_activities(builder: Builder, default_name: &str) -> Result<Builder, Refusal> {
    if builder.is_set(ACTIVITIES) || !builder.config().0.activities.is_empty() {
        return Ok(builder);
    }
    let named = builder.activities.iter().map(|activity| activity.given.activity.as_str());
    let has_default = builder.default_handler.is_some() || named.len() == 0;
    let mut arns = Vec::new();
    for name in has_default.then_some(default_name).into_iter().chain(named) {
        let arn = Arn::parse(name, Resource::Activity).map_or_else(|| arn(Resource::Activity, name), Ok)?.to_string();
        if !arns.contains(&arn) {
            arns.push(arn);
        }
    }
    Ok(builder.or_set(ACTIVITY_ARN, arns.join(",")))
}
