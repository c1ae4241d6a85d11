//! Looking through the account for the state machines that use a worker's activities.

use std::collections::BTreeSet;

use super::error::failed;
use super::fleet::Fleet;
use super::output::print_error;
use super::progress::Progress;
use crate::check::machines::Machine;
use crate::check::tasks;
use crate::config::Config;
use crate::model::Arn;
use crate::service::aws::Aws;
use crate::service::machines::DESCRIBES;

#[derive(Default)]
pub(super) struct Search {
    pub(super) users: Vec<FoundMachine>,
    /// What could not be read. If this is not empty, the search may have missed some state machines.
    pub(super) unread: Vec<String>,
}

/// A state machine that has a Task on one of the activities. A release state machine doesn't count.
pub(super) struct FoundMachine {
    pub(super) arn: Arn,
    pub(super) machine: Machine,
    pub(super) activities: BTreeSet<Arn>,
}

impl Search {
    /// The watched machines, and then the others that were found.
    pub(super) fn with_watched(&self, fleets: &[Fleet]) -> Vec<Arn> {
        let mut all = Vec::new();
        for arn in fleets.iter().flat_map(|fleet| &fleet.config.watched).chain(self.users.iter().map(|user| &user.arn))
        {
            if !all.contains(arn) {
                all.push(arn.clone());
            }
        }
        all
    }
}

/// Only a deployed worker's account is searched.
pub(super) async fn for_fleets(fleets: &[Fleet], is_declined: bool) -> Search {
    if is_declined || fleets[0].function.is_none() {
        return Search::default();
    }
    find_users(&Aws::new(fleets[0].sdk.clone()), &Config::together(fleets.iter().map(|fleet| &fleet.config))).await
}

pub(super) async fn find_users(service: &Aws, config: &Config) -> Search {
    let mut search = Search::default();
    let mut machines = Vec::new();
    let listing = Progress::waiting("Listing the state machines");
    for region in BTreeSet::from_iter(config.activities.iter().map(|spec| spec.arn.region())) {
        match service.standard_machines(region).await {
            Ok(listed) => machines.extend(listed),
            Err(error) => search.unread.push(format!("the state machines in {region}: {}", failed(error))),
        }
    }
    drop(listing);
    machines.retain(|machine| config.own_machines().all(|own| own != machine));
    if let seconds @ 1.. = DESCRIBES.time_for(machines.len()).as_secs() {
        print_error(format_args!(
            "Reading {} state machines will take {seconds} s, to stay within the Step Functions quota.",
            machines.len()
        ));
    }
    let mut errors = Vec::new();
    let progress = Progress::counting("Reading the state machines", machines.len());
    let keep = |arn: &Arn, definition: &str| {
        progress.advance();
        match_machine(arn, definition, config)
    };
    for read in service.read_definitions(&machines, keep).await {
        match read {
            Ok(user) => search.users.extend(user),
            Err((_, error)) if error.code.as_deref() == Some("StateMachineDoesNotExist") => {}
            Err(error) => errors.push(error),
        }
    }
    let count = errors.len();
    search.unread.extend(errors.pop().map(|error| format!("{count} state machine(s): {}", failed(error))));
    search
}

fn match_machine(arn: &Arn, definition: &str, config: &Config) -> Option<FoundMachine> {
    let machine = Machine::deployed(arn.clone(), definition, false);
    let mut activities = BTreeSet::new();
    for task in tasks::find(machine.definition.as_ref().ok()?).iter().filter(|task| !task.is_release()) {
        activities
            .extend(config.activities.iter().map(|spec| &spec.arn).find(|it| it.as_str() == task.resource).cloned());
    }
    (!activities.is_empty()).then(|| FoundMachine { arn: arn.clone(), machine, activities })
}
