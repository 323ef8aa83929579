//! Backups of sharded state. The ranks write them, and the worker holds the files, so that they
//! outlive any rank.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use coord_job::{PieceSet, StatePart, StateVersion};
use coord_os::memory::MemoryFile;
use coord_proto::wire::backup_request::Request;
use coord_proto::wire::{BackupFile, BackupFiles, BackupWanted};

struct Backup {
    part: StatePart,
    slot: u32,
    is_written: bool,
    /// A rank may still be saving from it, so it is never written again.
    was_listed: bool,
    bytes: u64,
    file: MemoryFile,
}

#[derive(Default)]
pub struct Backups {
    kept: Vec<Backup>,
    /// Those that are no longer needed. Pages that exist already fill several times as fast.
    spares: Vec<Backup>,
}

impl Backups {
    /// Returns the answer, for a request that has one.
    pub fn on_request(&mut self, slot: u32, request: Request) -> Option<BackupFiles> {
        let files = match request {
            Request::Wanted(wanted) => self.begin(slot, wanted, coord_os::memory::spare),
            Request::Listing(version) => {
                let wanted = self
                    .kept
                    .iter_mut()
                    .filter(|it| it.is_written && it.part.version == version.into());
                let list = |backup: &mut Backup| {
                    backup.was_listed = true;
                    backup.to_wire()
                };
                Ok(wanted.map(list).collect())
            }
            Request::Written(version) => {
                let is_own =
                    |it: &&mut Backup| (it.slot, it.part.version) == (slot, version.into());
                self.kept.iter_mut().filter(is_own).for_each(|it| it.is_written = true);
                return None;
            }
            Request::Complete(version) => {
                self.give_up(|it| it < version.into());
                return None;
            }
            Request::Unneeded(_) => {
                *self = Self::default();
                return None;
            }
        };
        Some(match files {
            Ok(files) => BackupFiles { files, error: None },
            Err(error) => BackupFiles { files: vec![], error: Some(format!("{error:#}")) },
        })
    }

    /// What it has of each state, oldest first.
    pub fn parts(&self) -> Vec<StatePart> {
        let mut states = BTreeMap::<StateVersion, PieceSet>::new();
        for StatePart { version, pieces } in
            self.kept.iter().filter(|it| it.is_written).map(|it| &it.part)
        {
            states.entry(*version).or_insert_with(|| pieces.clone()).add(pieces);
        }
        states.into_iter().map(|(version, pieces)| StatePart { version, pieces }).collect()
    }

    fn give_up(&mut self, is_unwanted: impl Fn(StateVersion) -> bool) {
        let unwanted = self.kept.extract_if(.., |it| is_unwanted(it.part.version));
        self.spares.extend(unwanted.filter(|it| !it.was_listed));
    }

    /// The oldest and the newest before `version`. The first was whole on all hosts, and the second
    /// may be.
    fn span_before(&self, version: StateVersion) -> Option<[StateVersion; 2]> {
        let earlier = self.kept.iter().map(|it| it.part.version).filter(|&it| it < version);
        Some([earlier.clone().min()?, earlier.max()?])
    }

    /// A host with no memory for two backups gives up the earlier one first. `spare_memory` is
    /// [`coord_os::memory::spare`].
    fn begin(
        &mut self,
        slot: u32,
        BackupWanted { part, bytes }: BackupWanted,
        spare_memory: impl Fn(u64) -> Option<u64>,
    ) -> Result<Vec<BackupFile>> {
        let part = StatePart::try_from(part.unwrap_or_default())?;
        self.kept.retain(|it| it.is_written || it.part.version == part.version);
        if let Some([oldest, newest]) = self.span_before(part.version) {
            self.give_up(|it| oldest < it && it < newest);
        }
        let file = loop {
            if let Some(index) = self.spares.iter().position(|it| it.bytes == bytes) {
                break self.spares.swap_remove(index).file;
            }
            let all = || self.kept.iter().chain(&self.spares);
            let promised: u64 =
                self.kept.iter().filter(|it| !it.is_written).map(|it| it.bytes).sum();
            let spare = spare_memory(all().map(|it| it.bytes).sum::<u64>() - promised);

            match (spare.filter(|&spare| spare < promised + bytes), self.span_before(part.version))
            {
                (None, _) => {
                    self.spares.retain(|it| it.slot != slot);
                    break MemoryFile::create()?;
                }
                _ if !self.spares.is_empty() => self.spares.clear(),
                (_, Some([_, newest])) => self.give_up(|it| it == newest),
                (Some(spare), None) => bail!(
                    "it needs {} MiB or more, and the host has {} MiB to spare",
                    (promised + bytes).div_ceil(1 << 20),
                    spare >> 20
                ),
            }
        };
        let backup = Backup { part, slot, is_written: false, was_listed: false, bytes, file };
        let files = vec![backup.to_wire()];
        self.kept.push(backup);
        Ok(files)
    }
}

impl Backup {
    fn to_wire(&self) -> BackupFile {
        let path = self.file.path().as_os_str().as_encoded_bytes().into();
        BackupFile { path, pieces: Some(self.part.pieces.clone().into()) }
    }
}

#[test]
fn the_older_backup_stays_until_the_newer_is_complete_unless_memory_is_short() {
    let steps_kept = |memory: u64| {
        let mut backups = Backups::default();
        let mut seen = vec![];
        for step in 1..=3 {
            let version = StateVersion { generation: 1, step };
            for slot in 0..2 {
                let pieces = PieceSet::from_fn(2, |piece| piece == slot as usize);
                let part = Some(StatePart { version, pieces }.into());
                backups
                    .begin(slot, BackupWanted { part, bytes: 10 }, |used| Some(memory - used))?;
            }
            (0..2).for_each(|slot| _ = backups.on_request(slot, Request::Written(version.into())));
            let whole = backups.parts().into_iter().filter(|it| it.pieces.is_all());
            seen.push(Vec::from_iter(whole.map(|it| it.version.step)));
            backups.on_request(0, Request::Complete(version.into()));
            assert_eq!(backups.parts().len(), 1);
        }
        anyhow::Ok(seen)
    };
    assert_eq!(steps_kept(40).unwrap(), [vec![1], vec![1, 2], vec![2, 3]]);
    assert_eq!(steps_kept(35).unwrap(), [[1], [2], [3]]);
    assert!(steps_kept(15).unwrap_err().to_string().contains("to spare"));
}
