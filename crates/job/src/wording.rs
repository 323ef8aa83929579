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
