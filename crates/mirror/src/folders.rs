//! Uploads a checkpoint or an export in place of an earlier one. Each has a *last file*, without which
//! it is of no use. The bucket never has that beside the files of another upload, and keeps the
//! earlier one meanwhile if nothing else differs.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coord_checkpoint::{INDEX_FILE, MANIFEST_FILE, WEIGHTS_FILE, is_of_weights};
use coord_folder::export::{
    CARD_FILE, CHAT_TEMPLATE_FILE, MAX_CARD_BYTES, is_exported, is_our_card, keeps_card,
};
use coord_store::{Object, Url};

use crate::{Owner, Place};

/// A larger file is not downloaded to see whether it has changed.
const MAX_COMPARED_BYTES: u64 = 32 << 20;

pub struct FolderUpload<'a> {
    place: &'a Place,
    owner: &'a Owner,
    path: PathBuf,
    url: Url,
    /// What the bucket had there at the start.
    stored: Vec<Object>,
}

impl<'a> FolderUpload<'a> {
    /// `name` is that of a folder within the job's.
    pub fn new(place: &'a Place, owner: &'a Owner, name: &str) -> Result<Self> {
        let url = place.url.join(name)?;
        let stored = place.bucket.list(&url)?;
        Ok(Self { place, owner, path: place.folder.join(name), url, stored })
    }

    pub fn send_checkpoint(&self) -> Result<()> {
        let changed = self.changed_but(&[MANIFEST_FILE])?;
        if !changed.is_empty() {
            self.withdraw(MANIFEST_FILE)?;
        }
        self.remove_stale()?;
        self.send(changed.iter().map(String::as_str).chain([MANIFEST_FILE]))
    }

    pub fn send_export(&self) -> Result<()> {
        let is_sharded = self.path.join(INDEX_FILE).exists();
        let [last, rival] =
            if is_sharded { [INDEX_FILE, WEIGHTS_FILE] } else { [WEIGHTS_FILE, INDEX_FILE] };
        let changed = self.changed_but(&[last, CARD_FILE])?;
        let card = self.may_send_card()?.then_some(CARD_FILE);
        if !self.withdraw(rival)? && is_sharded {
            tracing::warn!(
                "{} may not be deleted, so it was emptied. Delete it: transformers would read it in place of the shards",
                self.url.join(rival)?
            );
        }
        if changed.is_empty() {
            // The card changes with every export, and is no reason to leave the bucket without a model.
            self.remove_stale()?;
            return self.send([last].into_iter().chain(card));
        }
        self.withdraw(last)?;
        self.remove_stale()?;
        self.send(changed.iter().map(String::as_str).chain(card).chain([last]))
    }

    fn find(&self, name: &str) -> Option<&Object> {
        self.stored.iter().find(|object| object.url.file_name() == name)
    }

    /// The files that the bucket may lack, or have otherwise.
    fn changed_but(&self, others: &[&str]) -> Result<Vec<String>> {
        let mut changed = vec![];
        for name in files_in(&self.path)?.into_iter().filter(|name| !others.contains(&&name[..])) {
            if !self.find(&name).map_or(Ok(false), |it| self.is_same(it, &self.path.join(&name)))? {
                changed.push(name);
            }
        }
        Ok(changed)
    }

    fn is_same(&self, object: &Object, path: &Path) -> Result<bool> {
        Ok(object.bytes == path.metadata()?.len()
            && object.bytes <= MAX_COMPARED_BYTES
            && self.place.bucket.get(&object.url)? == Some(fs::read(path)?))
    }

    /// Not over one that the user has put in the bucket.
    fn may_send_card(&self) -> Result<bool> {
        if let Some(Object { url, bytes, .. }) = self.find(CARD_FILE)
            && (*bytes > MAX_CARD_BYTES
                || self.place.bucket.get(url)?.is_some_and(|text| !is_our_card(&text)))
        {
            tracing::warn!("{}", keeps_card(url));
            return Ok(false);
        }
        Ok(self.path.join(CARD_FILE).is_file())
    }

    /// False if the object may not be deleted, and was emptied.
    fn withdraw(&self, name: &str) -> Result<bool> {
        let Some(Object { url, .. }) = self.find(name) else { return Ok(true) };
        let is_deleted = self.place.bucket.try_delete(url)?;
        if !is_deleted {
            self.place.bucket.put(url, vec![])?;
        }
        Ok(is_deleted)
    }

    /// What an earlier upload had, and this one has not.
    fn remove_stale(&self) -> Result<()> {
        for Object { url, .. } in &self.stored {
            let name = url.file_name();
            let is_stale =
                is_exported(name) && self.path.exists() && !self.path.join(name).exists();
            // Nothing reads shards that no index lists, and an added chat template is the user's.
            if is_stale
                && name != CHAT_TEMPLATE_FILE
                && !self.place.bucket.try_delete(url)?
                && !is_of_weights(name)
            {
                tracing::warn!(
                    "{url} is of an earlier export, and may not be deleted. Delete it before you load the model"
                );
            }
        }
        Ok(())
    }

    fn send<'n>(&self, names: impl Iterator<Item = &'n str>) -> Result<()> {
        for name in names {
            // A large file takes long enough for another launch to begin.
            self.owner.check(self.place)?;
            self.place.bucket.upload(&self.path.join(name), &self.url.join(name)?)?;
        }
        Ok(())
    }
}

pub fn files_in(folder: &Path) -> Result<Vec<String>> {
    let files = fs::read_dir(folder)?.flatten().filter(|entry| entry.path().is_file());
    Ok(files.filter_map(|entry| entry.file_name().into_string().ok()).collect())
}
