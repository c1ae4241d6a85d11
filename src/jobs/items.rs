//! The index of an activity's open jobs, and one job's item.
//! This is stored data: docs/internals/contributing.md describes it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::lease::stored::{Edited, Stored};
use crate::lease::{CallSeq, Digest, GroupKey, Millis};
use crate::model::{Arn, TaskToken, sha256};

/// After its slot was taken, a job's start may be sent for this long.
pub(super) const START_WINDOW: Millis = 30_000;
/// AWS refuses a request that was signed five minutes ago. So a job whose execution has not appeared this long after it
/// took its slot will never start.
pub(super) const ABANDON_AFTER: Millis = START_WINDOW + 305_000;
const NAME_BYTES: usize = 16;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Index {
    pub(super) revision: u64,
    /// When each job took its slot, by the job's name.
    pub(crate) jobs: BTreeMap<String, Millis>,
    /// The group of each job that has one, by the job's name.
    pub(super) groups: BTreeMap<String, Digest>,
}

impl Index {
    pub(crate) fn id(activity: &Arn) -> String {
        format!("jobs:{activity}")
    }
}

impl Stored for Index {
    const REPAIR: &str = "don't delete it, because it is the only list of the open jobs. Set `revision` to a number, \
                          and set `jobs` to a map with one entry for each of this activity's job:NAME items, with NAME \
                          as the key and the number 0 as the value";
}

impl Edited for Index {
    fn revision(&self) -> u64 {
        self.revision
    }
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Job {
    pub(super) activity: String,
    pub(super) token: TaskToken,
    /// The ARN of the state machine. The job is its execution with the job's name. A deferred task has none.
    pub(super) machine: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) input: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) group: Option<GroupKey>,
}

impl Job {
    pub(super) fn id(name: &str) -> String {
        format!("job:{name}")
    }
}

impl Stored for Job {
    const REPAIR: &str = "delete it, and stop its job. Its task then times out, and the state's Retry rule puts it \
                          back in the queue";
}

/// A job's position in the order of starts. Jobs that took their slots at the same time are ordered by name.
pub(super) fn call_seq(name: &str, since: Millis) -> CallSeq {
    CallSeq::new(since, name.get(..8).and_then(|digits| u64::from_str_radix(digits, 16).ok()).unwrap_or(0))
}

/// The start of the token's SHA-256, so that the name can be shown without revealing the token.
pub(super) fn job_name(token: &TaskToken) -> String {
    hex::encode(&sha256(token.as_str())[..NAME_BYTES])
}

/// Whether an execution's name could be a job's. Others may start the same state machine too.
pub(crate) fn is_job_name(name: &str) -> bool {
    name.len() == 2 * NAME_BYTES && name.bytes().all(|digit| digit.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::lease::{Attributes, stored};

    #[test]
    fn the_stored_job_and_its_index_open_whole_and_belong_together() {
        assert_belong_together([
            include_str!("../../tests/stored/job-1.json"),
            include_str!("../../tests/stored/job-index-1.json"),
        ]);
        assert_belong_together([
            include_str!("../../tests/stored/job-1-group.json"),
            include_str!("../../tests/stored/job-index-1-groups.json"),
        ]);
    }

    #[track_caller]
    fn assert_belong_together(samples: [&str; 2]) {
        let [job_item, index_item]: [Attributes; 2] = samples.map(|text| serde_json::from_str(text).unwrap());
        let job: Job = stored::read(job_item.clone()).unwrap();
        let index: Index = stored::read(index_item.clone()).unwrap();
        let name = job_name(&job.token);
        assert!(index.jobs.contains_key(&name) && is_job_name(&name), "{name}");

        let index_id = Index::id(&Arn::parse(&job.activity, crate::model::Resource::Activity).unwrap());
        for (id, written, sample) in [
            (Job::id(&name), stored::after(0, &job), job_item),
            (index_id, stored::after(index.revision - 1, &index), index_item),
        ] {
            assert_eq!(sample["id"], json!(id));
            // A write leaves the attributes that it doesn't set.
            let is_kept = |(name, value): (&String, &Value)| sample.get(name).unwrap_or(&json!({})) == value;
            assert!(written.len() > 2 && written.iter().all(is_kept), "{written:?}");
        }
    }
}
