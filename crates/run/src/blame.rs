//! A rank's last lines, and the account of a failure that is made from them.

use std::collections::VecDeque;

use crate::group::{Cause, Failure};

const LINES_KEPT: usize = 60;
const LINES_SHOWN: usize = 20;
const MAX_LINE_BYTES: usize = 1000;
/// How Gloo, NCCL and PyTorch's store say that another rank has gone or never came.
const COMPLAINTS: [&str; 5] = [
    "ncclRemoteError",
    "remote process exited",
    "Watchdog caught collective operation timeout",
    "DistNetworkError",
    "DistStoreError",
];
/// Anybody may say these, so they count only on a line that names one of the libraries.
const LOST_CONNECTIONS: [&str; 4] =
    ["closed by peer", "reset by peer", "Connection was likely closed", "Broken pipe"];
const LIBRARIES: [&str; 4] = ["gloo", "c10d", "NCCL", "TCPStore"];

#[derive(Default)]
pub struct LastLines(VecDeque<String>);

impl LastLines {
    pub fn note(&mut self, text: &str) {
        let newest: Vec<_> = text.lines().rev().take(LINES_KEPT).collect();
        let shortened = |line: &str| line[..line.floor_char_boundary(MAX_LINE_BYTES)].to_owned();
        self.0.extend(newest.into_iter().rev().map(shortened));
        self.0.drain(..self.0.len().saturating_sub(LINES_KEPT));
    }

    fn last_traceback(&self) -> Option<usize> {
        self.0.iter().rposition(|line| line.contains("Traceback (most recent call last)"))
    }

    pub fn complain_of_a_peer(&self) -> bool {
        self.0.iter().skip(self.last_traceback().unwrap_or(0)).any(|line| {
            let has_any = |phrases: &[&str]| phrases.iter().any(|phrase| line.contains(phrase));
            has_any(&COMPLAINTS) || has_any(&LOST_CONNECTIONS) && has_any(&LIBRARIES)
        })
    }

    pub fn show_an_exception_of_its_own(&self) -> bool {
        self.last_traceback().is_some() && !self.complain_of_a_peer()
    }

    /// For what argparse says of a local-rank argument.
    fn advice(&self) -> Option<String> {
        let spelling_after = |phrase: &str| {
            let rest = self.0.iter().rev().find_map(|line| Some(line.split_once(phrase)?.1))?;
            ["local-rank", "local_rank"].into_iter().find(|it| rest.contains(&format!("--{it}")))
        };
        if let Some(given) = spelling_after("unrecognized arguments:") {
            let other = if given == "local-rank" { "local_rank" } else { "local-rank" };
            return Some(format!(
                "The program does not know --{given}. If it declares --{other}, run it with --local_rank_arg {other}. If it reads LOCAL_RANK from its environment, pass neither"
            ));
        }
        let wanted = spelling_after("arguments are required:")?;
        Some(format!("The program needs --{wanted}. Run it with --local_rank_arg {wanted}"))
    }
}

pub fn lost_copy(host: &str) -> String {
    format!("the copy of the code on {host} was deleted, with what the program had written in it")
}

/// The account without the rank's own output.
pub fn headline(failure: &Failure, host: &str) -> String {
    let rank = failure.rank;
    match &failure.cause {
        Cause::Exit { how, .. } => format!("rank {rank} on {host} failed first ({how})"),
        Cause::HostLost(reason) => format!("rank {rank} was lost with {host}: {reason}"),
        Cause::CopyLost => lost_copy(host),
        Cause::Silence(timeout) => format!(
            "no rank has printed for {timeout:?} (--silence_timeout), and rank {rank} on {host} has been silent the longest"
        ),
    }
}

pub fn account(failure: &Failure, host: &str, last_lines: &LastLines) -> String {
    let mut text = headline(failure, host);
    if matches!(failure.cause, Cause::CopyLost) {
        return text;
    }
    let lines = &last_lines.0;
    text += if lines.is_empty() { ". It printed nothing" } else { ". Its last lines:" };
    let shown = lines.iter().skip(lines.len().saturating_sub(LINES_SHOWN));
    text.extend(shown.map(|line| format!("\n    {line}")));
    text.extend(last_lines.advice().map(|advice| format!("\n{advice}")));
    text
}
