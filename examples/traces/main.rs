//! Exports each task's span with OpenTelemetry, as part of the trace that the task's input names.

use std::collections::HashMap;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use serde::Deserialize;
use sfn_activity_worker::{Context, Failure, TraceContext, Worker};
use tracing::level_filters::LevelFilter;
use tracing::{Instrument, Span, info_span, warn};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Deserialize)]
struct Order {
    items: u32,
}

async fn price(order: Order, _: Context) -> Result<u64, Failure> {
    async { Ok(u64::from(order.items) * 250) }.instrument(info_span!("look up the price")).await
}

fn continue_trace(span: &Span, trace: TraceContext) {
    let headers = HashMap::from([("traceparent".to_owned(), trace.traceparent())]);
    if let Err(error) = span.set_parent(TraceContextPropagator::new().extract(&headers)) {
        warn!(%error, "the task starts a trace of its own");
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // Before the runtime starts, since the exporter's client blocks.
    let exporter = SpanExporter::builder().with_http().with_protocol(Protocol::HttpJson).build()?;
    let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).build();
    // Below WARN, the AWS SDK and the Lambda runtime would give away tokens and payloads.
    let ours = Targets::new()
        .with_default(LevelFilter::WARN)
        .with_targets(["sfn_activity_worker", "traces"].map(|it| (it, LevelFilter::INFO)));
    let spans = tracing_opentelemetry::layer().with_tracer(provider.tracer("worker"));
    tracing_subscriber::registry().with(spans).with(tracing_subscriber::fmt::layer()).with(ours).init();

    let worker = Worker::from_env().requeue(true).handler(price).trace_key("/traceparent").on_trace(continue_trace);
    let worker = worker.before_reply(move |_| {
        let provider = provider.clone();
        async move {
            // Lambda freezes the process once it has the reply.
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || provider.force_flush()).await {
                warn!(%error, "spans could not be exported");
            }
        }
    });
    Ok(tokio::runtime::Runtime::new()?.block_on(worker.build()?.serve_lambda())?)
}
