//! `coord logs`: the files of `logs/`, merged in the order of time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use coord_folder::text_log::{self, Source};
use coord_folder::{Tail, status};
use coord_job::{OrRefuse, refuse};
use coord_telemetry::printable;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How much of each file is held at a time.
const CHUNK_BYTES: u64 = 32 << 10;

pub struct LogView {
    pub rank: Option<u32>,
    /// Go on until the job's coordinator has ended.
    pub follow: bool,
    pub timestamps: bool,
}

/// The folder of a job in S3 goes when the job ends, and the rest is then read from a copy.
pub fn show(output_dir: &Path, view: &LogView, out: &mut impl Write) -> Result<()> {
    let locate = || coord_mirror::folder_to_read(output_dir).or_refuse();
    let mut readers = BTreeMap::new();
    let mut place = locate()?;
    status::read(&place)?;
    loop {
        let folder = &place;
        // Looking before the read leaves no line behind when the job ends.
        let goes_on = view.follow && status::has_coordinator(folder);
        let is_wanted = |source: &Source| view.rank.is_none_or(|it| *source == Source::Rank(it));
        for source in text_log::sources(folder)?.into_iter().filter(is_wanted) {
            readers.entry(source).or_insert_with(|| Reader::new(folder, source));
        }
        merge(&mut readers, view, out)?;
        out.flush()?;
        if !folder.exists()
            && let Some(copy) = Some(locate()?).filter(|copy| copy != folder)
        {
            readers.iter_mut().for_each(|(source, it)| it.tail.move_to(source.path(&copy)));
            place = copy;
            continue;
        }
        if !goes_on {
            return if readers.is_empty() { explain_silence(folder, view.rank) } else { Ok(()) };
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

fn explain_silence(folder: &Path, rank: Option<u32>) -> Result<()> {
    let ranks = status::read(folder)?.ranks.len();
    match rank {
        Some(rank) if ranks > 0 && rank as usize >= ranks => refuse!(
            "the job in {} has had no rank {rank}. Give --rank a number below {ranks}",
            folder.display()
        ),
        Some(rank) => tracing::info!("nothing is logged of rank {rank}"),
        None => tracing::info!("nothing is logged in {}", folder.display()),
    }
    Ok(())
}

fn merge(
    readers: &mut BTreeMap<Source, Reader>,
    view: &LogView,
    out: &mut impl Write,
) -> Result<()> {
    let mut heads = BinaryHeap::new();
    for (&source, reader) in readers.iter_mut() {
        let mut tail = reader.tail.clone();
        // A file that is gone may turn up elsewhere.
        if tail.restart_if_rewritten() && tail.path().exists() {
            reader.tail = tail;
        }
        heads.extend(reader.next()?.map(|(time, text)| Reverse((time, source, text))));
    }
    while let Some(Reverse((time, source, text))) = heads.pop() {
        if view.timestamps {
            write!(out, "{time} ")?;
        }
        if let (None, Source::Rank(rank)) = (view.rank, source) {
            write!(out, "[rank {rank}] ")?;
        }
        writeln!(out, "{}", printable(&text))?;
        let next = readers.get_mut(&source).expect("its line was just shown").next()?;
        heads.extend(next.map(|(time, text)| Reverse((time, source, text))));
    }
    Ok(())
}

struct Reader {
    tail: Tail,
    lines: VecDeque<String>,
    /// That of the last line with one, which a line without one shares.
    time: String,
}

impl Reader {
    fn new(folder: &Path, source: Source) -> Self {
        Self { tail: Tail::new(source.path(folder)), lines: VecDeque::new(), time: String::new() }
    }

    /// A line's time and text.
    fn next(&mut self) -> Result<Option<(String, String)>> {
        if self.lines.is_empty() {
            let keep = |line: &[u8]| self.lines.push_back(String::from_utf8_lossy(line).into());
            self.tail.read(CHUNK_BYTES, keep)?;
        }
        let Some(line) = self.lines.pop_front() else { return Ok(None) };
        let timed = line.split_once(' ').filter(|(word, _)| is_timestamp(word));
        let (time, text) = timed.unwrap_or((&self.time, &line));
        self.time = time.to_owned();
        Ok(Some((self.time.clone(), text.to_owned())))
    }
}

fn is_timestamp(word: &str) -> bool {
    let shape = word.bytes().map(|byte| if byte.is_ascii_digit() { b'0' } else { byte });
    shape.eq(*b"0000-00-00T00:00:00.000000Z")
}
