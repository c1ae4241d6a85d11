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
