//! Makes whole lines of text from what a program writes.

use std::time::Duration;

/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: usize = 1 << 20;
/// A progress bar redraws its line after a carriage return. One state of it is shown this often.
const REDRAW_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Lines {
    /// It has no line feed, and a carriage return only at its end.
    unfinished: Vec<u8>,
    next_redraw: Duration,
}

impl Lines {
    /// The lines that `data` completes, each with its line feed.
    pub fn push(&mut self, data: &[u8], now: Duration) -> String {
        let mut whole = Vec::new();
        if self.unfinished.ends_with(b"\r") || data.contains(&b'\r') {
            data.iter().for_each(|&byte| self.push_byte(byte, &mut whole, now));
        } else if data.contains(&b'\n') {
            let end = data.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
            whole = std::mem::replace(&mut self.unfinished, data[end..].into());
            whole.extend_from_slice(&data[..end]);
        } else {
            self.unfinished.extend_from_slice(data);
        }
        if self.unfinished.len() > MAX_LINE_BYTES {
            let is_start = |at: &usize| self.unfinished[*at] & 0xc0 != 0x80;
            let cut = (MAX_LINE_BYTES - 3..=MAX_LINE_BYTES).rfind(is_start);
            let rest = self.unfinished.split_off(cut.unwrap_or(MAX_LINE_BYTES));
            self.end_line(&mut whole);
            self.unfinished = rest;
        }
        text(whole)
    }

    /// A last line that has no end.
    pub fn finish(&mut self) -> String {
        let mut whole = Vec::new();
        if !matches!(self.unfinished[..], [] | [b'\r']) {
            self.end_line(&mut whole);
        }
        text(whole)
    }

    fn push_byte(&mut self, byte: u8, whole: &mut Vec<u8>, now: Duration) {
        match (self.unfinished.last(), byte) {
            (_, b'\n') => self.end_line(whole),
            (None | Some(b'\r'), b'\r') => {}
            (Some(b'\r'), _) => {
                if now >= self.next_redraw {
                    self.next_redraw = now + REDRAW_INTERVAL;
                    self.end_line(whole);
                }
                self.unfinished.clear();
                self.unfinished.push(byte);
            }
            _ => self.unfinished.push(byte),
        }
    }

    fn end_line(&mut self, whole: &mut Vec<u8>) {
        self.unfinished.pop_if(|last| *last == b'\r');
        whole.append(&mut self.unfinished);
        whole.push(b'\n');
    }
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes)
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assembled(data: &[u8], chunk_bytes: usize) -> String {
        let mut lines = Lines::default();
        let pushed = data.chunks(chunk_bytes).map(|chunk| lines.push(chunk, Duration::ZERO));
        pushed.collect::<String>() + &lines.finish()
    }

    #[test]
    fn lines_do_not_depend_on_how_they_were_cut() {
        let data = ["模型\n\ndos\r\n\r0%\r50%\r100%\n".as_bytes(), b"\xff!\nno end"].concat();
        for chunk_bytes in 1..=data.len() {
            assert_eq!(assembled(&data, chunk_bytes), "模型\n\ndos\n0%\n100%\n\u{fffd}!\nno end\n");
        }
    }

    #[test]
    fn a_progress_bar_is_shown_now_and_then() {
        let mut lines = Lines::default();
        let redraw = |at| lines.push(format!("\r{at}").as_bytes(), Duration::from_secs(at));
        assert_eq!((0..6).map(redraw).collect::<String>(), "0\n2\n4\n");
        assert_eq!(lines.finish(), "5\n");
    }

    #[test]
    fn an_endless_line_is_cut_between_characters() {
        let endless = "模".repeat(MAX_LINE_BYTES);
        let text = assembled(endless.as_bytes(), 65_536);
        assert!(text.lines().all(|line| line.len() <= MAX_LINE_BYTES));
        assert!(text.lines().collect::<String>() == endless);
    }
}
