//! Two activities that call one supplier through a shared HTTP client. Their error type tells the worker which
//! failures to retry, even when a helper wraps it in an anyhow error.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context as _;
use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sfn_activity_worker::{Activity, Builder, Context, Limit, NamedError, Retry, State, Worker};

#[cfg(test)]
mod tests;

#[derive(Deserialize, Serialize)]
struct Order {
    article: String,
}

#[derive(Deserialize, Serialize)]
struct Quote {
    cents: u64,
}

#[derive(Deserialize, Serialize)]
struct Receipt {
    number: u64,
}

#[derive(Debug, thiserror::Error)]
enum ShopError {
    #[error("the supplier is busy")]
    Busy { wait: Option<Duration> },
    #[error("the article is sold out")]
    SoldOut,
    #[error("the supplier is down")]
    Down(#[source] reqwest::Error),
    #[error("the supplier could not be asked")]
    Other(#[from] anyhow::Error),
}

impl NamedError for ShopError {
    fn name(&self) -> &str {
        match self {
            Self::SoldOut => "Shop.SoldOut",
            _ => "",
        }
    }

    fn retry(&self) -> Retry {
        match self {
            Self::Busy { wait } => Retry::Throttled(*wait),
            Self::Down(_) => Retry::Later,
            Self::SoldOut | Self::Other(_) => Retry::No,
        }
    }
}

struct Shop {
    client: reqwest::Client,
    supplier: String,
}

impl Shop {
    async fn quote(&self, order: Order, _: Context) -> Result<Quote, ShopError> {
        Ok(self.ask("quotes", &order).await?)
    }

    async fn buy(&self, order: Order, _: Context) -> anyhow::Result<Receipt> {
        self.ask("orders", &order).await.context("nothing was bought")
    }

    async fn ask<T: DeserializeOwned>(&self, path: &str, order: &Order) -> anyhow::Result<T> {
        let request = self.client.post(format!("{}/{path}", self.supplier)).json(order);
        let response = request.send().await.map_err(ShopError::Down)?;
        accepted(response)?.json().await.context("the supplier's answer can't be read")
    }
}

fn accepted(response: Response) -> Result<Response, ShopError> {
    let seconds = response.headers().get(RETRY_AFTER).and_then(|header| header.to_str().ok()?.parse().ok());
    response.error_for_status().map_err(|error| match error.status() {
        Some(StatusCode::TOO_MANY_REQUESTS) => ShopError::Busy { wait: seconds.map(Duration::from_secs) },
        Some(StatusCode::GONE) => ShopError::SoldOut,
        Some(status) if status.is_server_error() => ShopError::Down(error),
        _ => ShopError::Other(error.into()),
    })
}

fn worker(shop: Shop) -> Builder {
    let shop = State::new(shop);
    Worker::from_env()
        .named_limit("supplier", Limit::new().concurrency(3).tasks_per_second(5.0))
        .limit("supplier")
        .requeue(true)
        .activity(Activity::new("quote").handler(shop.handler(Shop::quote)))
        .activity(Activity::new("buy").handler(shop.handler(Shop::buy)).weight(10))
}

#[tokio::main]
async fn main() -> ExitCode {
    let supplier = std::env::var("SUPPLIER").unwrap_or_else(|_| "http://127.0.0.1:8090".to_owned());
    worker(Shop { client: reqwest::Client::new(), supplier }).main().await
}
