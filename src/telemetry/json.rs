//! Log lines as JSON, each with the fields of every span around it.

use std::fmt;

use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::{JsonFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormattedFields, MakeWriter};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

/// A field of this name holds a JSON object, whose members become fields. `tracing` has no other
/// way to take names that are not known at compile time.
const EXTRA_FIELDS: &str = "fields";
/// The worker's own spans, whose fields also go to the top of a line.
const OWN_SPANS: [&str; 2] = ["invocation", "task"];

pub(crate) fn json_layer(output: impl for<'a> MakeWriter<'a> + 'static) -> impl Layer<Registry> {
    tracing_subscriber::fmt::layer().fmt_fields(JsonFields::new()).event_format(JsonLines).with_writer(output)
}

struct JsonLines;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for JsonLines {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let (mut line, mut merged) = (Fields::default(), Fields::default());
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            let extensions = span.extensions();
            let written = extensions.get::<FormattedFields<JsonFields>>().map_or("", |fields| fields.as_str());
            for (name, value) in serde_json::from_str::<Map<_, _>>(written).unwrap_or_default() {
                if OWN_SPANS.contains(&span.name()) {
                    line.insert(&name, value.clone());
                }
                merged.insert(&name, value);
            }
            merged.insert("name", span.name().into());
        }
        event.record(&mut line);
        if !merged.0.is_empty() {
            line.0.entry("span").or_insert(merged.0.into());
        }
        let mut now = String::new();
        SystemTime.format_time(&mut Writer::new(&mut now))?;
        // Lambda filters by these two, so no field may take their place.
        line.0.retain(|name, _| name != "timestamp" && name != "level");
        write!(out, r#"{{"timestamp":"{now}","level":"{}""#, event.metadata().level())?;
        for (name, value) in line.0.remove_entry("message").into_iter().chain(line.0) {
            write!(out, ",{}:{value}", Value::from(name))?;
        }
        writeln!(out, "}}")
    }
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    fn insert(&mut self, name: &str, value: Value) {
        let extra = value.as_str().filter(|_| name == EXTRA_FIELDS);
        match extra.and_then(|text| serde_json::from_str::<Map<_, _>>(text).ok()) {
            // They can't take the place of another field, or turn the line into a metric.
            Some(extra) => extra.into_iter().filter(|(name, _)| name != "_aws").for_each(|(name, value)| {
                self.0.entry(name).or_insert(value);
            }),
            None => drop(self.0.insert(name.trim_start_matches("r#").to_owned(), value)),
        }
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.insert(field.name(), format!("{value:?}").into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.insert(field.name(), value.into());
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.insert(field.name(), value.into());
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.insert(field.name(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.insert(field.name(), value.into());
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.insert(field.name(), value.into());
    }
}
