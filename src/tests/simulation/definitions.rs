//! What the machines that use the first activity say, where that is not just what we ship.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::random::{pick, up_to};
use super::settings::{Own, Work};
use crate::model::Arn;
use crate::stand_in::StandIn;
use crate::tests::backlog::STARTER;
use crate::tests::rig::secs;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Definitions {
    AsShipped,
    /// The executions from before this time have no rule for requeue.
    RuleAdded(Duration),
    /// From this time on, `HeartbeatSeconds` is 6 in place of 30.
    HeartbeatLowered(Duration),
    /// A second watched machine sends a third of the tasks, and has no rule for requeue.
    SecondWithoutRule,
    /// A second watched machine has a Map that goes on after any error.
    SecondPassesOverBadRows,
}

impl Definitions {
    pub(super) fn draw(random: &mut Rng) -> Self {
        use Definitions::*;
        let at = up_to(random, secs(600));
        pick(random, [AsShipped, RuleAdded(at), HeartbeatLowered(at), SecondWithoutRule, SecondPassesOverBadRows])
    }

    pub(super) fn has_second_machine(self) -> bool {
        matches!(self, Self::SecondWithoutRule | Self::SecondPassesOverBadRows)
    }

    /// Whether every execution may be requeued.
    pub(super) fn all_have_the_rule(self) -> bool {
        !matches!(self, Self::RuleAdded(_) | Self::SecondWithoutRule)
    }

    pub(super) fn create_machines(self, stand_in: &StandIn, own: &Own) {
        let shipped = shipped_state(own.work);
        let add = |kind: &str, state: Value| stand_in.add_machine(own.machine(kind).name(), &own.arn, state).unwrap();
        add("work", if matches!(self, Self::RuleAdded(_)) { without_rule(shipped.clone()) } else { shipped.clone() });
        match self {
            Self::SecondWithoutRule => drop(add("work-too", without_rule(shipped))),
            Self::SecondPassesOverBadRows => {
                let machine = add("work-too", shipped.clone());
                let map =
                    json!({"Type": "Map", "ToleratedFailurePercentage": 5, "ItemProcessor": machine_of(own, shipped)});
                let text = json!({"States": {"Each": map}}).to_string();
                stand_in.with(|model, _| model.describe_as(&machine, text, Value::Null));
            }
            Self::AsShipped | Self::RuleAdded(_) | Self::HeartbeatLowered(_) => {}
        }
    }

    /// When the first machine is updated, and its new definition.
    pub(super) fn update(self, own: &Own) -> Option<(Duration, String)> {
        let mut state = shipped_state(own.work);
        let at = match self {
            Self::RuleAdded(at) => at,
            Self::HeartbeatLowered(at) => {
                state["HeartbeatSeconds"] = json!(6);
                at
            }
            _ => return None,
        };
        Some((at, machine_of(own, state).to_string()))
    }

    pub(super) fn machine_for(self, own: &Own, execution: usize) -> Arn {
        own.machine(if self == Self::SecondWithoutRule && execution.is_multiple_of(3) { "work-too" } else { "work" })
    }
}

/// The Task of a machine that we ship.
fn shipped_state(work: Work) -> Value {
    let source = if work == Work::Tasks { STARTER } else { include_str!("../../../statemachines/job.asl.json") };
    let mut state = serde_json::from_str::<Value>(source).unwrap()["States"]["Work"].take();
    // A slot whose handler was killed stays taken until then, which a day would make slow to simulate.
    if work != Work::Tasks {
        state["TimeoutSeconds"] = json!(1_800);
    }
    state
}

fn without_rule(mut state: Value) -> Value {
    state["Retry"].as_array_mut().unwrap().retain(|rule| rule["ErrorEquals"] != json!(["Worker.Requeued"]));
    state
}

fn machine_of(own: &Own, mut state: Value) -> Value {
    state["Resource"] = json!(own.arn.as_str());
    json!({"StartAt": "Work", "States": {"Work": state}})
}
