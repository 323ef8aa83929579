//! The program's standard output and standard error, whose readers may be slow, stopped or gone.

use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::Duration;

use same_file::Handle;

use crate::stream::Stream;
pub use crate::stream::write_whole;

/// About 60,000 lines of progress.
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// At the program's end, a pipe that takes nothing for this long is taken to have no reader.
const PATIENCE: Duration = Duration::from_secs(20);
/// Two streams may meet again further on, as in `coord launch | tee` on a terminal.
const HEAD_START: Duration = Duration::from_millis(100);

pub(crate) static STDERR: LazyLock<Stream> =
    LazyLock::new(|| Stream::new(io::stderr(), MAX_QUEUED_BYTES));
static STDOUT: LazyLock<Stream> = LazyLock::new(|| Stream::new(io::stdout(), usize::MAX));

/// From here on, the log, bars and [`print`] never wait for a reader. It is for programs that
/// others rely on while they run. They must [`drain`] before they exit.
pub fn write_in_background() -> io::Result<()> {
    STDERR.start_thread().and_then(|()| STDOUT.start_thread())
}

/// Writes a result to standard output, after what has been logged.
pub fn print(text: String) {
    if matches!((Handle::stdout(), Handle::stderr()), (Ok(out), Ok(err)) if out == err) {
        return STDERR.push_result(text);
    }
    STDERR.flush_within(HEAD_START);
    STDOUT.push_result(text);
}

/// Waits until the log is written, for a thread that writes to the same streams by itself.
pub fn flush_log() {
    STDERR.flush(None);
}

pub fn is_drained() -> bool {
    STDERR.flush_within(Duration::ZERO) && STDOUT.flush_within(Duration::ZERO)
}

/// Waits until all is written. A result is waited for without limit, as is a terminal, whose user
/// will be back. The rest of the log is given up once nothing reads it.
pub fn drain() {
    STDOUT.flush(None);
    STDERR.flush((!io::stderr().is_terminal()).then_some(PATIENCE));
}

/// Why a result could not be printed, unless its reader had left.
pub fn take_failure() -> Option<io::Error> {
    STDOUT.take_failure().filter(|error| error.kind() != ErrorKind::BrokenPipe)
}

/// Standard output, for a command whose work and exit status must not depend on `| head`.
pub struct Stdout;

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        unless_reader_left(io::stdout().write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        unless_reader_left(io::stdout().flush(), ())
    }
}

/// For a command that only prints, and so may stop when its reader has seen enough.
pub fn ignore_broken_pipe(result: anyhow::Result<()>) -> anyhow::Result<()> {
    let has_left = |error: &io::Error| error.kind() == ErrorKind::BrokenPipe;
    match result {
        Err(error) if error.downcast_ref().is_some_and(has_left) => Ok(()),
        result => result,
    }
}

fn unless_reader_left<T>(result: io::Result<T>, otherwise: T) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(otherwise),
        result => result,
    }
}
