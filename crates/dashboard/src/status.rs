//! A job's status, as `coord status` prints it.

use std::fmt::Write;

use anyhow::Result;
use coord_folder::status::{Activity, RankStatus, Status, TimeSpent};
use coord_job::{checkpoint_folder, counted};
use coord_telemetry::{clock_time, printable};

/// `now` is the Unix time.
pub fn describe(status: &Status, now: f64) -> Result<String> {
    let mut text = status.state.to_string();
    match status.restarts {
        Some(restarts @ 1..) => write!(text, " after {}", counted(restarts, "restart"))?,
        None if status.last_step > 0 || status.ranks.is_empty() => {
            write!(text, " at step {}", status.step)?;
        }
        _ => {}
    }
    if let Some(loss) = status.loss {
        write!(text, " of {}, loss {loss:.4}", status.last_step)?;
    }
    if let Some(why) = status.error.as_ref().or(status.waiting_for.as_ref()) {
        write!(text, ": {}", why.lines().map(printable).collect::<Vec<_>>().join("\n"))?;
    }
    text.push('\n');
    text.extend(pace(status, now));
    text.extend(status.time_spent.and_then(shares));
    if let Some(best) = status.best {
        writeln!(
            text,
            "best: {}, with a held-out loss of {:.4}",
            checkpoint_folder(best.step),
            best.loss
        )?;
    }
    text += &table(status.ranks.iter().map(row).collect());
    for idle in &status.idle_hosts {
        let why = if idle.is_reachable { "has no rank" } else { "does not answer" };
        writeln!(text, "{} {why}", printable(&idle.host))?;
    }
    if let Some(page) = &status.page {
        writeln!(text, "watch it at {}", printable(page))?;
    }
    Ok(text)
}

/// A line with the figures of the progress line.
fn pace(status: &Status, now: f64) -> Option<String> {
    let activity = status.activity?;
    if activity == Activity::Unknown {
        let age = clock_time(now - status.updated_at?);
        return Some(format!(
            "this is {age} old: the coordinator may be frozen or its disk full, or this machine's clock is ahead\n"
        ));
    }
    let ago = status.stepped_at.map(|at| now - at).filter(|_| activity != Activity::Training);
    let speed = status.speed.filter(|_| activity == Activity::Training);
    let parts = [
        Some(activity.to_string()),
        ago.map(|ago| format!("last step {} ago", clock_time(ago))),
        speed.map(|speed| format!("{:.0} tokens/s", speed.tokens_per_second)),
        status.seconds_left.map(|left| format!("{} left", clock_time(left))),
    ];
    Some(Vec::from_iter(parts.into_iter().flatten()).join(", ") + "\n")
}

fn shares(spent: TimeSpent) -> Option<String> {
    let total = spent.total();
    let share = |(activity, seconds): (Activity, f64)| {
        let percent = (100.0 * seconds / total).round();
        (percent > 0.0).then(|| format!("{percent}% {activity}"))
    };
    let shares = Vec::from_iter(spent.parts().into_iter().filter_map(share));
    (total > 0.0).then(|| format!("{} in all: {}\n", clock_time(total), shares.join(", ")))
}

fn row(rank: &RankStatus) -> [String; 8] {
    let machine = rank.machine.as_ref().filter(|name| !name.is_empty() && **name != rank.host);
    let cells = [
        format!("rank {}", rank.rank),
        rank.host.clone(),
        machine.map_or(String::new(), |name| format!("({name})")),
        format!("pid {}", rank.pid.map_or("-".into(), |pid| pid.to_string())),
        rank.device.clone(),
        rank.step_seconds.map_or(String::new(), |it| format!("{:.1} ms/step", it * 1e3)),
        rank.gpu.as_ref().map_or(String::new(), ToString::to_string),
        if rank.straggler { "STRAGGLER".into() } else { String::new() },
    ];
    cells.map(|cell| printable(&cell))
}

/// A column with nothing in it takes no space.
fn table<const COLUMNS: usize>(rows: Vec<[String; COLUMNS]>) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; COLUMNS]| {
        let cells = row.iter().zip(widths).filter(|&(_, width)| width > 0);
        let pad = |(cell, width): (&String, usize)| {
            cell.clone() + &" ".repeat(width + 2 - cell.chars().count())
        };
        cells.map(pad).collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
