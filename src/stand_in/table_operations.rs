//! The DynamoDB operations that the HTTP front serves: GetItem, DeleteItem, and the worker's own two updates.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::items::Items;
use super::refusal::Refusal;
use crate::lease::Attributes;

pub(super) fn call(items: &mut Items, now: Instant, operation: &str, request: &Value) -> Result<Value, Refusal> {
    let unknown = || Refusal::new("ValidationException", "the stand-in's table takes only the worker's own calls");
    let id = request["Key"]["id"]["S"].as_str().ok_or_else(unknown)?;
    let mut values =
        decode(&json!({"M": request["ExpressionAttributeValues"]})).as_object().cloned().unwrap_or_default();
    let (field, item) = match (operation, request["UpdateExpression"].as_str().and_then(|text| text.split_once(' '))) {
        ("GetItem", _) => ("Item", items.read(now, id)?),
        ("DeleteItem", _) => {
            items.delete(now, id)?;
            return Ok(json!({}));
        }
        ("UpdateItem", Some(("ADD", "wake_ups :one"))) => ("Attributes", items.add_one(now, id, "wake_ups")?),
        ("UpdateItem", Some(("SET", _))) => {
            let revision = match request["ConditionExpression"].as_str() {
                Some("attribute_not_exists(#revision)") => 0,
                Some("#revision = :expected") => {
                    values.remove(":expected").and_then(|it| it.as_u64()).ok_or_else(unknown)?
                }
                _ => return Err(unknown()),
            };
            let set = Attributes::from_iter(values.into_iter().map(|(name, value)| (name.replacen(':', "", 1), value)));
            let conflict = || Refusal::new("ConditionalCheckFailedException", "The conditional request failed");
            ("Attributes", items.update(now, id, revision, set)?.ok_or_else(conflict)?)
        }
        _ => return Err(unknown()),
    };
    Ok(if item.is_empty() { json!({}) } else { json!({field: encode(&item.into())["M"]}) })
}

fn encode(value: &Value) -> Value {
    match value {
        Value::Null => json!({"NULL": true}),
        Value::Bool(flag) => json!({"BOOL": flag}),
        Value::Number(number) => json!({"N": number.to_string()}),
        Value::String(text) => json!({"S": text}),
        Value::Array(items) => json!({"L": Value::from_iter(items.iter().map(encode))}),
        Value::Object(fields) => {
            json!({"M": Value::from_iter(fields.iter().map(|(name, value)| (name, encode(value))))})
        }
    }
}

fn decode(attribute: &Value) -> Value {
    match attribute.as_object().and_then(|typed| typed.iter().next()).map(|(kind, value)| (kind.as_str(), value)) {
        Some(("N", Value::String(number))) => number.parse().map_or(Value::Null, Value::Number),
        Some(("L", Value::Array(items))) => items.iter().map(decode).collect(),
        Some(("M", Value::Object(fields))) => fields.iter().map(|(name, value)| (name, decode(value))).collect(),
        Some(("S" | "BOOL", value)) => value.clone(),
        _ => Value::Null,
    }
}
