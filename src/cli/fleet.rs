//! The workers that an operator's command is about, and their items in the table.

use std::sync::Arc;

use super::CliResult;
use crate::config;
use crate::config::names::TABLE;
use crate::config::{ActivitySpec, Config, Settings};
use crate::lease::{Item, Request, Table};
use crate::service::{Sdk, ServiceError, retry_briefly};
use crate::worker::connect_table;

/// Where the settings come from.
#[derive(clap::Args)]
pub(super) struct Source {}

impl Source {
    pub(super) async fn settings(&self) -> CliResult<Settings> {
        Ok(config::from_env())
    }
}

pub(super) struct Fleet {
    pub(super) config: Config,
    pub(super) sdk: Arc<Sdk>,
    table: Option<Arc<dyn Table>>,
}

impl Fleet {
    pub(super) async fn find(source: &Source) -> CliResult<Self> {
        let (config, mut problems) = Config::read(&source.settings().await?, &[]);
        if config.activities.is_empty() && problems.is_empty() {
            problems.push(config::no_activity());
        }
        config::refuse(&problems)?;
        let sdk = Sdk::load(config.activities[0].arn.region()).await;
        Ok(Self { table: connect_table(&config, sdk.clone()), config, sdk })
    }

    /// The item afterwards, or nothing if a write came second.
    pub(super) async fn call(&self, activity: &ActivitySpec, request: &Request) -> CliResult<Option<Item>> {
        let missing = || format!("{TABLE} is not set, and a pause is kept in the table. Deploy with SharedLimits=true");
        let table = self.table.as_deref().ok_or_else(missing)?;
        retry_briefly(request.action(), || request.send(table, activity.arn.as_str())).await.map_err(failed)
    }
}

pub(super) fn failed((action, error): (&str, ServiceError)) -> Box<dyn std::error::Error> {
    format!("{action} failed: {error}. {}", error.advice(action).replace("the worker's role", "your role")).into()
}
