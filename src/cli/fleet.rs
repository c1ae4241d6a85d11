//! The workers that an operator's command is about, and their items in the table.

use std::sync::Arc;

use aws_config::meta::region::ProvideRegion;

use super::CliResult;
use crate::config;
use crate::config::settings::TABLE;
use crate::config::{ActivitySpec, Config, Settings};
use crate::lease::{Item, Request, Table};
use crate::service::functions::{FunctionRef, Functions, Lambda};
use crate::service::{Sdk, ServiceError, retry_briefly};
use crate::worker::connect_table;

/// Where the settings come from.
#[derive(clap::Args)]
pub(super) struct Source {
    /// Read the settings from this deployed worker, by its function's name or ARN, and not from the environment
    #[arg(long, value_name = "FUNCTION")]
    worker: Option<String>,
}

impl Source {
    pub(super) async fn settings(&self) -> CliResult<Settings> {
        let Some(name) = self.worker.as_deref().map(str::trim) else { return Ok(config::from_env()) };
        let mut function = FunctionRef::new(name, "");
        if function.region.is_empty() {
            let region = aws_config::default_provider::region::default_provider().region().await;
            function.region =
                region.ok_or("no region is configured. Set AWS_REGION, or give the function's ARN")?.to_string();
        }
        let lambda = Lambda::new(Sdk::load(&function.region).await);
        let described = retry_briefly("lambda:GetFunctionConfiguration", || lambda.describe(&function)).await;
        let mut settings = described.map_err(failed)?.environment;
        settings.retain(|name, _| name.starts_with("WORKER_"));
        if settings.is_empty() {
            return Err(
                format!("{name} has no WORKER_* variable that you may read. Name the worker, not its handler").into()
            );
        }
        Ok(settings)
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

    /// The activity with this name or ARN, or without one, all.
    pub(super) fn choose(&self, name: Option<&str>) -> CliResult<Vec<&ActivitySpec>> {
        let all = &self.config.activities;
        let Some(name) = name.map(str::trim) else { return Ok(all.iter().collect()) };
        let chosen = Vec::from_iter(all.iter().filter(|spec| spec.is_called(name)));
        if chosen.is_empty() {
            let names = Vec::from_iter(all.iter().map(|spec| spec.name.as_str())).join(", ");
            return Err(format!("the worker has no activity {name:?}. It has {names}").into());
        }
        Ok(chosen)
    }

    /// Changes an activity's item, and returns what `edit` returned for the version that was written.
    pub(super) async fn edit<T>(&self, activity: &ActivitySpec, edit: impl Fn(&mut Item) -> T) -> CliResult<T> {
        // A write fails its condition only when a worker's has just succeeded, and those are few.
        loop {
            let mut item = self.call(activity, &Request::Read).await?.unwrap_or_default();
            let result = edit(&mut item);
            if self.call(activity, &Request::Write(Box::new(item))).await?.is_some() {
                return Ok(result);
            }
        }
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
