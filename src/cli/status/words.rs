//! Numbers and times, as `status` writes them.

/// In at most two units, such as `45s`, `14m` or `3h12m`.
pub(super) fn span(seconds: u64) -> String {
    let (minutes, hours) = ((seconds + 30) / 60, (seconds + 1_800) / 3_600);
    match seconds {
        0..120 => format!("{seconds}s"),
        _ if minutes < 60 => format!("{minutes}m"),
        _ if hours < 24 => format!("{}h{:02}m", minutes / 60, minutes % 60),
        _ => format!("{}d{:02}h", hours / 24, hours % 24),
    }
}

/// With commas, as in `4,100`.
pub(super) fn number(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// With enough digits that a slow queue doesn't show as 0.
pub(super) fn rate(per_second: f64) -> String {
    let digits = if per_second > 0.0 && per_second < 0.095 { 3 } else { 1 };
    format!("{per_second:.digits$}")
}
