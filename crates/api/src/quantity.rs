//! Amounts of resources, as Kubernetes writes them.

use std::{borrow::Cow, collections::BTreeMap};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Amounts by the name of their resource.
pub type Amounts = BTreeMap<String, Amount>;

/// A number or a string, as in a pod's `resources`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Amount(pub Value);

/// The bytes in `2Gi`, `1.5G`, `1e9` or a plain number. It also reads counts, such as that of GPUs.
pub fn bytes(quantity: &Value) -> Option<u64> {
    number(quantity).map(|amount| amount.ceil() as u64)
}

/// The thousandths in `500m`, `0.5` or `2`.
pub fn thousandths(quantity: &Value) -> Option<u64> {
    number(quantity).map(|amount| (amount * 1000.0).round() as u64)
}

/// `bytes` as a quantity, in MiB if that is exact.
pub fn of_bytes(bytes: u64) -> Value {
    if bytes.is_multiple_of(1 << 20) { format!("{}Mi", bytes >> 20) } else { bytes.to_string() }.into()
}

fn number(quantity: &Value) -> Option<f64> {
    let Some(text) = quantity.as_str() else { return quantity.as_f64() };
    let (number, base) = text.strip_suffix('i').map_or((text, 1000f64), |number| (number, 1024.0));
    let scaled = |(unit, power)| Some(number.strip_suffix(unit)?.parse::<f64>().ok()? * base.powi(power));
    let amount = "kMGTPE".chars().zip(1..).chain([('K', 1), ('m', -1)]).find_map(scaled);
    amount.or_else(|| text.parse().ok()).filter(|amount| amount.is_finite())
}

impl JsonSchema for Amount {
    fn schema_name() -> Cow<'static, str> {
        "Amount".into()
    }

    fn inline_schema() -> bool {
        true
    }

    /// Not int-or-string, which would refuse `cpu: 0.5`.
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"x-kubernetes-preserve-unknown-fields": true})
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_spelling_of_an_amount_is_read() {
        let cases = json!(["1.5Gi", "2Ki", "3k", "128974848000m", "12e6", "1E", 7, "7", "lots", null]);
        let expected = [3 << 29, 2048, 3000, 128_974_848, 12_000_000, 10u64.pow(18), 7, 7].map(Some);
        assert!(cases.as_array().unwrap().iter().map(bytes).eq(expected.into_iter().chain([None, None])));
        assert_eq!([json!("700m"), json!(0.5), json!("2")].map(|it| thousandths(&it)), [700, 500, 2000].map(Some));
    }
}
