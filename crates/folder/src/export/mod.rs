//! `final/`: the model of a job's last checkpoint as it is handed out, with its card.

mod card;
mod edits;
mod history;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_checkpoint::{CONFIG_FILE, ExportFormat, GENERATION_FILE, is_of_weights};
use coord_job::{Job, TOKENIZER_FILES};
use coord_os::files::{cannot_read, cannot_write, exchange, rename, sync};

pub use self::card::{CARD_FILE, Card, MAX_CARD_BYTES, Pipeline, is_our_card};
use self::history::History;
use crate::checkpoints::{Checkpoints, FINAL_FOLDER};

/// Users add one to a base model's export. It changes no id, so it may stay beside the next.
pub const CHAT_TEMPLATE_FILE: &str = "chat_template.jinja";

/// What a launch asks of its `final/`.
pub struct Export {
    pub format: ExportFormat,
    pub card: Card,
}

/// Whether a file of this name belongs to one export, and so must not be left beside the next.
/// Any other file in `final/` is the user's, and so is a card that they have changed.
pub fn is_exported(name: &str) -> bool {
    is_of_weights(name)
        || [CONFIG_FILE, GENERATION_FILE].contains(&name)
        || TOKENIZER_FILES.contains(&name)
}

impl Export {
    /// Puts the model of the job's last step in the place of any earlier one, and returns its folder.
    pub fn write(&self, checkpoints: &Checkpoints, job: &Job) -> Result<PathBuf> {
        let checkpoint = checkpoints.path(job.steps);
        let draft = checkpoints.draft(FINAL_FOLDER)?;
        (self.format.write(&checkpoint, &draft.path()))
            .with_context(|| format!("cannot export {}", checkpoint.display()))?;
        let history = History::read(&checkpoints.folder(), job.steps);
        let card = (CARD_FILE.into(), self.card.text(job, &history, self.format.precision).into());
        for (name, contents) in checkpoints.companions().iter().chain([&card]) {
            let path = draft.path().join(name);
            fs::write(&path, contents).with_context(|| cannot_write(&path))?;
        }
        draft.sync().with_context(|| cannot_write(&draft.path()))?;
        let path = checkpoints.folder().join(FINAL_FOLDER);
        edits::save(&path, &draft.path(), &checkpoints.folder())?;
        keep_users_files(&path, &draft.path())?;
        let displaced = checkpoints.draft("replaced")?;
        replace_folder(&draft.path(), &path, &displaced.path().join(FINAL_FOLDER))
            .and_then(|()| sync(&checkpoints.folder()))
            .with_context(|| cannot_write(&path))?;
        Ok(path)
    }
}

fn keep_users_files(earlier: &Path, draft: &Path) -> Result<()> {
    if !earlier.is_dir() {
        return Ok(());
    }
    for entry in fs::read_dir(earlier).with_context(|| cannot_read(earlier))? {
        let name = entry.with_context(|| cannot_read(earlier))?.file_name();
        let path = earlier.join(&name);
        let is_added_template = name == CHAT_TEMPLATE_FILE && !draft.join(&name).exists();
        if name.to_str().is_some_and(is_exported) && !is_added_template
            || name == CARD_FILE && holds_our_card(&path)
        {
            continue;
        }
        if name == CARD_FILE {
            fs::remove_file(draft.join(CARD_FILE))?;
            tracing::warn!("{}", keeps_card(&path.display()));
        }
        link_tree(&path, &draft.join(name)).with_context(|| {
            let path = path.display();
            format!("cannot keep {path} beside the new model. Move it away, and launch again")
        })?;
    }
    let mode = earlier.metadata().with_context(|| cannot_read(earlier))?.permissions();
    sync(draft).and_then(|()| fs::set_permissions(draft, mode)).with_context(|| cannot_write(draft))
}

/// What to say of a card that is left as it is.
pub fn keeps_card(place: &dyn std::fmt::Display) -> String {
    format!(
        "{place} is yours, so it is kept, and may describe an earlier model. For a new card, delete it and launch again"
    )
}

fn holds_our_card(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() <= MAX_CARD_BYTES)
        && fs::read(path).is_ok_and(|text| is_our_card(&text))
}

/// Gives all at `from` a second name, or copies it where the file system has no hard links.
fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    let found = from.symlink_metadata()?;
    if !found.is_dir() {
        return fs::hard_link(from, to).or_else(|error| match found.is_file() {
            true => fs::copy(from, to).and_then(|_| sync(to)),
            false => Err(error),
        });
    }
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        link_tree(&from.join(&name), &to.join(name))?;
    }
    sync(to).and_then(|()| fs::set_permissions(to, found.permissions()))
}

/// In one step where the file system can. The earlier folder ends at `draft` or at `displaced`.
fn replace_folder(draft: &Path, target: &Path, displaced: &Path) -> io::Result<()> {
    if target.symlink_metadata().is_err() {
        return rename(draft, target);
    }
    exchange(draft, target).or_else(|_| {
        rename(target, displaced)?;
        rename(draft, target).inspect_err(|_| drop(rename(displaced, target)))
    })
}
