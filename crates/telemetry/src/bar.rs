//! Progress bars. indicatif lays them out, and the log's writer draws them below its lines.

use std::io;
use std::sync::Mutex;

use indicatif::{ProgressBar, ProgressDrawTarget, TermLike};

use crate::logging::shows_bars;
use crate::output::STDERR;

const FRAMES_PER_SECOND: u8 = 20;

/// A bar of one line, which is hidden unless [`shows_bars`].
pub fn new(length: u64) -> ProgressBar {
    let target = match shows_bars() {
        true => {
            ProgressDrawTarget::term_like_with_hz(Box::new(Frame::default()), FRAMES_PER_SECOND)
        }
        false => ProgressDrawTarget::hidden(),
    };
    ProgressBar::with_draw_target(Some(length), target)
}

/// Ends a bar, and leaves its last state on the terminal.
pub fn keep(bar: &ProgressBar) {
    bar.abandon();
    bar.set_draw_target(ProgressDrawTarget::hidden());
    STDERR.keep_bar();
}

/// Collects what indicatif draws between two flushes.
#[derive(Debug, Default)]
struct Frame(Mutex<String>);

impl TermLike for Frame {
    fn width(&self) -> u16 {
        console::Term::stderr().size().1
    }

    fn write_str(&self, text: &str) -> io::Result<()> {
        self.0.lock().unwrap().push_str(text);
        Ok(())
    }

    fn write_line(&self, text: &str) -> io::Result<()> {
        self.write_str(text)
    }

    fn flush(&self) -> io::Result<()> {
        let frame = std::mem::take(&mut *self.0.lock().unwrap());
        // On a narrow terminal, a frame that wrapped could not be drawn over.
        STDERR.set_bar(console::truncate_str(&frame, self.width().into(), "").into());
        Ok(())
    }

    fn clear_line(&self) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_up(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_down(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_right(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_left(&self, _: usize) -> io::Result<()> {
        Ok(())
    }
}
