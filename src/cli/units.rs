//! Quantities with the prefix that suits their size.

fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 1000.0 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    format!("{value:.*} {}", if unit == 0 { 0 } else { 2 }, units[unit])
}

pub fn bytes(count: u64) -> String {
    scaled(count as f64, &["B", "kB", "MB", "GB"])
}

pub fn flops(count: u64) -> String {
    scaled(count as f64, &["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"])
}

pub fn seconds(time: f64) -> String {
    scaled(time * 1e9, &["ns", "µs", "ms", "s"])
}
