//! Quantities with the prefix that suits their size.

fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 1000.0 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    format!("{value:.*} {}", if unit == 0 { 0 } else { 2 }, units[unit])
}

/// Such as `1.50 MB`.
pub fn bytes(count: u64) -> String {
    scaled(count as f64, &["B", "kB", "MB", "GB"])
}

/// Such as `2.00 GFLOP`.
pub fn flops(count: u64) -> String {
    scaled(count as f64, &["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"])
}

/// Such as `3.10 ms`.
pub fn seconds(time: f64) -> String {
    scaled(time * 1e9, &["ns", "µs", "ms", "s"])
}

/// Costs in seconds by name, such as `cpu 1.20 s, wall 700.00 ms`.
pub fn costs(costs: &std::collections::BTreeMap<String, f64>) -> String {
    let named: Vec<_> =
        costs.iter().map(|(name, cost)| format!("{name} {}", seconds(*cost))).collect();
    named.join(", ")
}
