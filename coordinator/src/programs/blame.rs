//! A rank's last lines, and the account of a failure that is made from them.

use std::collections::VecDeque;

use super::group::{Cause, Failure};

const LINES_KEPT: usize = 60;
const LINES_SHOWN: usize = 20;
const MAX_LINE_BYTES: usize = 1000;
/// How Gloo, NCCL and PyTorch's store say that another rank has gone or never came.
const COMPLAINTS: [&str; 8] = [
    "Connection closed by peer",
    "Connection reset by peer",
    "Connection was likely closed",
    "ncclRemoteError",
    "remote process exited",
    "Watchdog caught collective operation timeout",
    "DistNetworkError",
    "DistStoreError",
];

#[derive(Default)]
pub struct LastLines(VecDeque<String>);

impl LastLines {
    pub fn note(&mut self, text: &str) {
        let newest: Vec<_> = text.lines().rev().take(LINES_KEPT).collect();
        let shortened = |line: &str| line[..line.floor_char_boundary(MAX_LINE_BYTES)].to_owned();
        self.0.extend(newest.into_iter().rev().map(shortened));
        self.0.drain(..self.0.len().saturating_sub(LINES_KEPT));
    }

    pub fn complain_of_a_peer(&self) -> bool {
        self.0.iter().any(|line| COMPLAINTS.iter().any(|complaint| line.contains(complaint)))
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

pub fn account(failure: &Failure, host: &str, last_lines: &LastLines) -> String {
    let rank = failure.rank;
    let mut text = match &failure.cause {
        Cause::Exit { how, .. } => format!("rank {rank} on {host} failed first ({how})"),
        Cause::HostLost(reason) => format!("rank {rank} was lost with {host}: {reason}"),
        Cause::Silence(timeout) => format!(
            "no rank has printed for {timeout:?} (--silence_timeout), and rank {rank} on {host} has been silent the longest"
        ),
    };
    let lines = &last_lines.0;
    text += if lines.is_empty() { ". It printed nothing" } else { ". Its last lines:" };
    let shown = lines.iter().skip(lines.len().saturating_sub(LINES_SHOWN));
    text.extend(shown.map(|line| format!("\n    {line}")));
    text.extend(last_lines.advice().map(|advice| format!("\n{advice}")));
    text
}
