//! Times and foreign text, as logs show them.

use std::time::{Duration, SystemTime};

/// RFC 3339 in UTC, to the microsecond. Its width is fixed, so it sorts as text.
pub fn timestamp(at: SystemTime) -> String {
    let at = time::OffsetDateTime::from(at);
    let (hour, minute, second, micros) = at.to_hms_micro();
    format!("{}T{hour:02}:{minute:02}:{second:02}.{micros:06}Z", at.date())
}

/// A length of time, such as `01:02:03` or `2d 00:00:10`.
pub fn clock_time(seconds: f64) -> String {
    let length = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
    indicatif::FormattedDuration(length).to_string()
}

/// One line, in which nothing can steer a terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        let reverses_text = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() && character != '\t' || reverses_text {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Seconds since 1970, as JSON files give times.
pub fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timestamp_is_that_of_gnu_date() {
        let at = SystemTime::UNIX_EPOCH + Duration::from_micros(1_709_168_523_000_045);
        assert_eq!(timestamp(at), "2024-02-29T01:02:03.000045Z");
    }

    #[test]
    fn controls_are_spelled_out_and_the_rest_stays() {
        assert_eq!(printable("<b>中\t\x1b[2J\r\n\u{9b}"), "<b>中\t\\u{1b}[2J\\r\\n\\u{9b}");
    }
}
