//! Log lines as JSON, each with the fields of every span around it.

use std::fmt;

use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::{JsonFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormattedFields, MakeWriter};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Layer, Registry};

use crate::model;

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
        let mut line = Fields::default();
        let mut merged = Fields::default();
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
        let mut own = EventFields { line: &mut line, members: String::new() };
        event.record(&mut own);
        let members = own.members;
        if !merged.0.is_empty() {
            line.0.entry("span").or_insert(merged.0.into());
        }
        let mut now = String::new();
        SystemTime.format_time(&mut Writer::new(&mut now))?;
        // Lambda filters by these two, so no field may take their place.
        line.0.retain(|name, _| name != "timestamp" && name != "level");
        write!(out, r#"{{"timestamp":"{now}","level":"{}""#, event.metadata().level())?;
        let message = line.0.get_key_value("message");
        for (name, value) in message.into_iter().chain(line.0.iter().filter(|(name, _)| *name != "message")) {
            write!(out, ",{}:{value}", Value::from(name.as_str()))?;
        }
        write_members(&mut out, &members, &line.0, event.metadata().level().as_str())?;
        writeln!(out, "}}")
    }
}

/// Writes the members of a handler's own JSON line as it wrote them. They can't take the place of another field or
/// turn the line into a metric, so one whose name is taken gets `handler_` before it.
fn write_members(out: &mut Writer<'_>, json: &str, line: &Map<String, Value>, level: &str) -> fmt::Result {
    let members = model::Fields::of(json);
    for (name, value) in &members.0 {
        let taken_by = if name == "level" { Some(Value::from(level)) } else { line.get(name).cloned() };
        if taken_by.is_some() && taken_by == serde_json::from_str(value).ok() {
            continue;
        }
        let mut name = name.clone();
        if taken_by.is_some() || name == "timestamp" || name == "_aws" {
            name.insert_str(0, "handler_");
        }
        write!(out, ",{}:{value}", Value::from(name))?;
    }
    Ok(())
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

/// Puts an event's fields into its line, but keeps a JSON object of further ones as text.
struct EventFields<'a> {
    line: &'a mut Fields,
    members: String,
}

impl Visit for EventFields<'_> {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        let is_object = || value.trim_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(value).is_ok();
        if field.name() == EXTRA_FIELDS && is_object() {
            self.members = value.replace(['\r', '\n'], " ");
        } else {
            self.line.insert(field.name(), value.into());
        }
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.line.insert(field.name(), value.into());
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.line.insert(field.name(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.line.insert(field.name(), value.into());
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.line.insert(field.name(), value.into());
    }
}
