//! What DynamoDB refuses, and what it bills. docs/aws.md lists these facts.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::{Number, Value};
use tokio::time::Instant;

use super::refusal::Refusal;
use crate::lease::Attributes;

const KB: usize = 1_024;
const MAX_ITEM_BYTES: usize = 400 * KB;
const MAX_KEY_BYTES: usize = 2_048;
const MAX_DEPTH: usize = 32;
/// For any number but zero, without its sign.
const MAGNITUDES: Range<f64> = 1e-130..1e126;

/// The reads or the writes that each key can take. A real key may share its partition, and then gets less.
pub(crate) struct Capacity {
    bytes_in_a_unit: usize,
    units_a_second: f64,
    /// What each key had left after its last call.
    left: BTreeMap<String, (f64, Instant)>,
    /// All that would be billed.
    pub(crate) units_used: u64,
}

impl Capacity {
    /// The worker's reads are all consistent ones.
    pub(super) fn for_reads() -> Self {
        Self { bytes_in_a_unit: 4 * KB, units_a_second: 3_000.0, left: BTreeMap::new(), units_used: 0 }
    }

    pub(super) fn for_writes() -> Self {
        Self { bytes_in_a_unit: KB, units_a_second: 1_000.0, left: BTreeMap::new(), units_used: 0 }
    }

    /// Takes what a call on an item of this size needs. A key saves up one second's worth at most.
    pub(super) fn take(&mut self, now: Instant, id: &str, bytes: usize) -> Result<(), Refusal> {
        if !(1..=MAX_KEY_BYTES).contains(&id.len()) {
            return Err(invalid("a key must have 1 to 2,048 bytes"));
        }
        let units = bytes.div_ceil(self.bytes_in_a_unit).max(1);
        let (left, as_of) = self.left.entry(id.to_owned()).or_insert((self.units_a_second, now));
        *left = self.units_a_second.min(*left + (now - *as_of).as_secs_f64() * self.units_a_second);
        *as_of = now;
        if *left < units as f64 {
            return Err(Refusal::new("ThrottlingException", "the calls on this key exceed a partition's throughput"));
        }
        *left -= units as f64;
        self.units_used += units as u64;
        Ok(())
    }
}

/// Returns its size, if DynamoDB would store it.
pub(super) fn check_item(item: &Attributes) -> Result<usize, Refusal> {
    item.values().try_for_each(|value| check_value(value, 1))?;
    let size = item_size(item);
    if size > MAX_ITEM_BYTES { Err(invalid("the item is larger than 400 KB")) } else { Ok(size) }
}

fn check_value(value: &Value, depth: usize) -> Result<(), Refusal> {
    let is_out_of_range = |number: f64| number != 0.0 && !MAGNITUDES.contains(&number.abs());
    match value {
        _ if depth > MAX_DEPTH => Err(invalid("an attribute is nested more than 32 levels deep")),
        Value::Number(number) if number.as_f64().is_some_and(is_out_of_range) => {
            Err(invalid("a number's magnitude is below 1E-130, or 1E+126 or more"))
        }
        Value::Array(items) => items.iter().try_for_each(|item| check_value(item, depth + 1)),
        Value::Object(fields) => fields.values().try_for_each(|field| check_value(field, depth + 1)),
        _ => Ok(()),
    }
}

pub(crate) fn item_size(item: &Attributes) -> usize {
    item.iter().map(|(name, value)| name.len() + value_size(value)).sum()
}

/// A list or a map takes three bytes, and one more for each thing in it.
fn value_size(value: &Value) -> usize {
    match value {
        Value::Null | Value::Bool(_) => 1,
        Value::String(text) => text.len(),
        Value::Number(number) => 1 + significant_digits(number).div_ceil(2),
        Value::Array(items) => 3 + items.len() + items.iter().map(value_size).sum::<usize>(),
        Value::Object(fields) => 3 + fields.len() + item_size(fields),
    }
}

fn significant_digits(number: &Number) -> usize {
    let text = number.to_string();
    let mantissa = text.split('e').next().unwrap_or_default();
    mantissa.trim_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit).count()
}

fn invalid(why: &str) -> Refusal {
    Refusal::new("ValidationException", why)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn sizes_follow_the_documented_rules() {
        for (value, bytes) in [
            (json!("語"), 3),
            (json!(1_200), 2),
            (json!(-0.00123), 3),
            (json!(1.5e-100), 2),
            (json!([true, null]), 7),
            (json!({"ab": "c"}), 7),
        ] {
            assert_eq!(value_size(&value), bytes, "{value}");
        }
    }
}
