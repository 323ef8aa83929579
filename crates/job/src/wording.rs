//! Counts and lists in messages.

use std::fmt::Display;

/// "1 shard" or "2 shards", for a noun whose plural adds an s.
pub fn counted(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    let ending = if count == "1" { "" } else { "s" };
    format!("{count} {noun}{ending}")
}

/// "a, b and 3 more", which names `shown` items at most.
pub fn first_few(items: impl IntoIterator<Item = impl Display>, shown: usize) -> String {
    let mut items = items.into_iter();
    let named: Vec<_> = items.by_ref().take(shown).map(|item| item.to_string()).collect();
    match items.count() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

/// Three digits and a letter, as in "208K" and "1.50B".
pub fn rounded(count: f64) -> String {
    let units = [(1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")];
    let Some((unit, letter)) = units.into_iter().find(|&(unit, _)| count >= 0.9995 * unit) else {
        return format!("{count:.0}");
    };
    let number = count / unit;
    let decimals = usize::from(number < 9.995) + usize::from(number < 99.95);
    format!("{number:.decimals$}{letter}")
}

/// Such as `412 TFLOP/s (42% of peak)`.
pub fn describe_flops(per_second: f64, share_of_peak: Option<f64>) -> String {
    let units = [(1e15, "P"), (1e12, "T"), (1e9, "G")];
    let (size, prefix) =
        units.into_iter().find(|&(size, _)| per_second >= size).unwrap_or((1e6, "M"));
    let number = per_second / size;
    let decimals = usize::from(number < 100.0) + usize::from(number < 10.0);
    let share = share_of_peak.map(|share| format!(" ({:.0}% of peak)", 100.0 * share));
    format!("{number:.decimals$} {prefix}FLOP/s{}", share.unwrap_or_default())
}
