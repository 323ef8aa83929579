//! A bounded queue of lines in front of a file that may block, with a progress bar below them.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

use crate::format;

const FULL_PIPE_PAUSE: Duration = Duration::from_millis(5);

pub struct Stream {
    max_bytes: usize,
    queue: Mutex<Queue>,
    changed: Condvar,
    /// Held by whoever is writing. The queue's lock is never held during a write.
    file: Mutex<Box<dyn Write + Send>>,
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<String>,
    bytes: usize,
    /// Lines that are missing before the first of `entries`.
    dropped: u64,
    /// Only the newest frame counts, so frames never pile up.
    bar: String,
    drawn_bar: String,
    has_thread: bool,
    is_writing: bool,
    /// Counts the writes, by which a slow reader is told from none.
    writes: u64,
    holds_result: bool,
    failure: Option<io::Error>,
}

impl Queue {
    fn is_idle(&self) -> bool {
        !self.is_writing && !self.has_more()
    }

    fn has_more(&self) -> bool {
        !self.entries.is_empty() || self.bar != self.drawn_bar
    }

    fn pop(&mut self) -> Option<String> {
        self.entries.pop_front().inspect(|entry| self.bytes -= entry.len())
    }

    /// What to write next, and the lines that are lost if that fails. One write keeps a line whole
    /// among those of other processes.
    fn next_write(&mut self) -> (String, u64) {
        let entry = self.pop();
        let mut text = String::new();
        let mut lines = 0;
        let drawn = console::measure_text_width(&std::mem::take(&mut self.drawn_bar));
        if drawn > 0 && (entry.is_some() || self.bar.is_empty()) {
            text = format!("\r{:drawn$}\r", "");
        }
        if let Some(entry) = entry {
            lines = std::mem::take(&mut self.dropped);
            text.extend((lines > 0).then(|| format::gap(lines)));
            text += &entry;
            lines += lines_in(&entry);
        }
        if self.entries.is_empty() && !self.bar.is_empty() {
            self.drawn_bar.clone_from(&self.bar);
            text.extend(["\r", &self.bar]);
        }
        (text, lines)
    }
}

fn lines_in(entry: &str) -> u64 {
    entry.lines().count() as u64
}

impl Stream {
    /// Until it has a thread, those who push a line write it themselves.
    pub fn new(file: impl Write + Send + 'static, max_bytes: usize) -> Self {
        let (queue, changed) = Default::default();
        Self { max_bytes, queue, changed, file: Mutex::new(Box::new(file)) }
    }

    pub fn start_thread(&'static self) -> io::Result<()> {
        let mut queue = self.queue();
        if !queue.has_thread {
            std::thread::Builder::new().name("output".into()).spawn(|| {
                loop {
                    drop(self.changed.wait_while(self.queue(), |queue| !queue.has_more()));
                    self.write_all();
                }
            })?;
            queue.has_thread = true;
        }
        Ok(())
    }

    /// `entry` is whole lines. The oldest make way, since the last say how the program ended.
    pub fn push(&self, entry: String) {
        self.change(|queue| self.append(queue, entry));
    }

    /// As [`Self::push`], of what [`Self::flush`] must not give up.
    pub fn push_result(&self, entry: String) {
        self.change(|queue| {
            self.append(queue, entry);
            queue.holds_result = true;
        });
    }

    fn append(&self, queue: &mut Queue, entry: String) {
        while queue.bytes + entry.len() > self.max_bytes
            && let Some(oldest) = queue.pop()
        {
            queue.dropped += lines_in(&oldest);
        }
        queue.bytes += entry.len();
        queue.entries.push_back(entry);
    }

    /// An empty frame takes the bar away.
    pub fn set_bar(&self, frame: String) {
        self.change(|queue| queue.bar = frame);
    }

    /// Turns the bar into a line.
    pub fn keep_bar(&self) {
        self.change(|queue| {
            let bar = std::mem::take(&mut queue.bar);
            if !bar.is_empty() {
                self.append(queue, format!("{}\n", bar.trim_end()));
            }
        });
    }

    /// Waits until all is written, or until no write has ended for as long as `patience`.
    pub fn flush(&self, patience: Option<Duration>) {
        let mut queue = self.queue();
        while !queue.is_idle() {
            let writes = queue.writes;
            let is_stuck = |queue: &mut Queue| queue.writes == writes && !queue.is_idle();
            queue = match patience.filter(|_| !queue.holds_result) {
                None => self.changed.wait_while(queue, is_stuck).unwrap(),
                Some(limit) => {
                    match self.changed.wait_timeout_while(queue, limit, is_stuck).unwrap() {
                        (_, wait) if wait.timed_out() => return,
                        (queue, _) => queue,
                    }
                }
            };
        }
    }

    /// Returns whether all is written.
    pub fn flush_within(&self, limit: Duration) -> bool {
        let waited = self.changed.wait_timeout_while(self.queue(), limit, |queue| !queue.is_idle());
        waited.unwrap().0.is_idle()
    }

    pub fn take_failure(&self) -> Option<io::Error> {
        self.queue().failure.take()
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap()
    }

    fn change(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue();
        change(&mut queue);
        let has_thread = queue.has_thread;
        drop(queue);
        if has_thread { self.changed.notify_all() } else { self.write_all() }
    }

    fn write_all(&self) {
        let mut file = self.file.lock().unwrap();
        let mut queue = self.queue();
        while queue.has_more() {
            let (text, lines) = queue.next_write();
            queue.is_writing = true;
            drop(queue);
            let written = write_whole(&mut *file, text.as_bytes());
            queue = self.queue();
            (queue.is_writing, queue.writes) = (false, queue.writes + 1);
            queue.holds_result &= !queue.entries.is_empty();
            // A full disk may have room again, so the next line is tried too.
            if let Err(error) = written {
                queue.dropped += lines;
                queue.failure = Some(error);
            }
            self.changed.notify_all();
        }
    }
}

/// Like `write_all`, but it waits for a file that is non-blocking.
pub fn write_whole(file: &mut impl Write, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match blocking(|| file.write(bytes))? {
            0 => return Err(ErrorKind::WriteZero.into()),
            written => bytes = &bytes[written..],
        }
    }
    blocking(|| file.flush())
}

/// Another program may have left the file non-blocking.
fn blocking<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                std::thread::sleep(FULL_PIPE_PAUSE);
            }
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, PipeReader};

    use super::*;

    /// Several times what a pipe holds.
    const LINES: u64 = 50_000;

    fn unread_stream(max_bytes: usize) -> (&'static Stream, PipeReader) {
        let (reader, writer) = io::pipe().unwrap();
        let stream: &Stream = Box::leak(Box::new(Stream::new(writer, max_bytes)));
        stream.start_thread().unwrap();
        (0..LINES).for_each(|number| stream.push(format!("{number:049}\n")));
        (stream, reader)
    }

    /// Checks that each line is in its place or counted there. Returns how many were dropped.
    fn read_to_last_line(reader: PipeReader) -> u64 {
        let (mut lines, mut next, mut dropped) = (BufReader::new(reader).lines(), 0, 0);
        while next < LINES {
            let line = lines.next().unwrap().unwrap();
            if line.starts_with("warning: lines dropped here") {
                let count: u64 = line.rsplit(' ').next().unwrap().parse().unwrap();
                next += count;
                dropped += count;
                assert!(next < LINES, "the last line was dropped");
            } else {
                assert_eq!(line.parse(), Ok(next));
                next += 1;
            }
        }
        dropped
    }

    #[test]
    fn a_late_reader_gets_every_line_in_order() {
        let (_, reader) = unread_stream(4 << 20);
        assert_eq!(read_to_last_line(reader), 0);
    }

    #[test]
    fn beyond_the_bound_the_oldest_lines_are_dropped_and_counted() {
        let (stream, reader) = unread_stream(1000);
        assert!(stream.queue().entries.len() <= 20);
        assert!(read_to_last_line(reader) > LINES / 2);
    }

    #[test]
    fn a_log_that_nobody_reads_is_given_up_and_a_result_is_not() {
        let (stream, reader) = unread_stream(4 << 20);
        stream.flush(Some(Duration::from_millis(1)));
        assert!(!stream.queue().is_idle());
        stream.push_result("result\n".into());
        let reading = std::thread::spawn(|| {
            BufReader::new(reader).lines().any(|line| line.unwrap() == "result")
        });
        stream.flush(Some(Duration::ZERO));
        assert!(stream.queue().is_idle() && reading.join().unwrap());
    }
}
