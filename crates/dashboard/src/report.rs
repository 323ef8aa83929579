//! `coord report`: the page as one file that needs nothing else.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_job::{OrRefuse, refuse};
use coord_mirror::folder_to_read;
use coord_os::{files, privacy};
use coord_store::Url;

use crate::history::History;
use crate::page::{self, Data, Mode};
use crate::{print, settings};

const REPORT_FILE: &str = "report.html";
const COMPARISON_FILE: &str = "comparison.html";
const MAX_JOBS: usize = 100;

/// A `file` of `-` is standard output.
pub fn write_report(jobs: &[PathBuf], file: Option<PathBuf>) -> Result<()> {
    if jobs.len() > MAX_JOBS {
        refuse!("a report holds {MAX_JOBS} jobs at most, and these are {}. Name fewer", jobs.len());
    }
    let page = render(jobs).or_refuse()?;
    let path = file.unwrap_or_else(|| default_path(jobs));
    if path == Path::new("-") {
        return print(&page);
    }
    if path.is_file() && !page::is_report(&path) {
        refuse!("{} is not a report, so it stays. Name another --output_file", path.display());
    }
    write_as_private_as(jobs, &path, &page)
        .with_context(|| format!("cannot write {}. Name another --output_file", path.display()))
        .or_refuse()?;
    print(&format!("{}\n", path.display()))
}

fn default_path(jobs: &[PathBuf]) -> PathBuf {
    match jobs {
        [job] if !Url::is_one(job) => job.join(REPORT_FILE),
        [_] => REPORT_FILE.into(),
        _ => COMPARISON_FILE.into(),
    }
}

/// The jobs may be closed to other users, and a report tells of their files and hosts.
fn write_as_private_as(jobs: &[PathBuf], path: &Path, page: &str) -> io::Result<()> {
    let statuses = Vec::from_iter(jobs.iter().map(|job| job.join(coord_folder::STATUS_FILE)));
    privacy::inherit_from(&statuses, files::parent_of(path));
    let mut file = File::create(path)?;
    let earlier = file.metadata()?;
    if earlier.is_file() {
        // Some file systems have no modes.
        let _ = files::set_mode(&file, files::mode(&earlier) & !privacy::current_mask());
    }
    file.write_all(page.as_bytes())
}

fn render(jobs: &[PathBuf]) -> Result<String> {
    let folders: Vec<_> = jobs.iter().map(|job| folder_to_read(job)).collect::<Result<_>>()?;
    let mut histories = Vec::from_iter(folders.iter().map(|folder| History::new(folder)));
    let mut runs = vec![];
    let mut tiles = vec![];
    for ((history, job), name) in histories.iter_mut().zip(jobs).zip(distinct_names(jobs)) {
        let mut run = history.view()?;
        run.damage.iter().for_each(|damage| tracing::warn!("{}", job.join(damage).display()));
        tiles.push(run.finer_tiles()?);
        run.name = name;
        runs.push(run);
    }
    let data = Data::new(runs, settings::differences(&folders));
    Ok(page::render(&data, Mode::Report(&tiles))?.body)
}

/// Each folder's own name, after as many of its parents' as tell it from the others.
fn distinct_names(jobs: &[PathBuf]) -> Vec<String> {
    let parts = |job: &PathBuf| -> Vec<String> {
        let path = job.canonicalize().unwrap_or_else(|_| job.clone());
        path.iter().map(|part| part.to_string_lossy().into()).collect()
    };
    let paths = Vec::from_iter(jobs.iter().map(parts));
    let name = |path: &Vec<String>| {
        let is_own =
            |end: &&[String]| paths.iter().all(|other| other == path || !other.ends_with(end));
        (0..path.len()).rev().map(|start| &path[start..]).find(is_own).unwrap_or(path).join("/")
    };
    paths.iter().map(name).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_shows_no_more_of_its_path_than_it_must() {
        let jobs = ["/none/a/out", "/none/b/out", "/none/b/big", "s3://none/c/out"].map(Into::into);
        assert_eq!(super::distinct_names(&jobs), ["a/out", "b/out", "big", "c/out"]);
    }
}
