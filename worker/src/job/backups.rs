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
    bytes: u64,
    file: MemoryFile,
}

#[derive(Default)]
pub struct Backups {
    kept: Vec<Backup>,
    /// Those that are no longer needed. Pages that exist already fill several times as fast.
    spares: Vec<Backup>,
    /// By slot, the states whose files a rank has open. Their memory cannot be freed or written over.
    readers: Vec<(u32, StateVersion)>,
}

impl Backups {
    /// Returns the answer, for a request that has one.
    pub fn on_request(&mut self, slot: u32, request: Request) -> Option<BackupFiles> {
        let files = match request {
            Request::Wanted(wanted) => self.begin(slot, wanted, coord_os::memory::spare),
            Request::Listing(version) => {
                self.readers.push((slot, version.into()));
                let is_wanted = |it: &&Backup| it.is_written && it.part.version == version.into();
                Ok(self.kept.iter().filter(is_wanted).map(Backup::to_wire).collect())
            }
            Request::Closed(version) => {
                let index = self.readers.iter().position(|&it| it == (slot, version.into()))?;
                self.readers.swap_remove(index);
                return None;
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
        self.spares.extend(self.kept.extract_if(.., |it| is_unwanted(it.part.version)));
    }

    pub fn on_exit(&mut self, slot: u32) {
        self.readers.retain(|&(reader, _)| reader != slot);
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
        let open: Vec<_> = self.readers.iter().map(|&(_, version)| version).collect();
        let is_open = |backup: &Backup| open.contains(&backup.part.version);
        let file = loop {
            let is_reusable = |it: &Backup| it.bytes == bytes && !is_open(it);
            if let Some(index) = self.spares.iter().position(is_reusable) {
                break self.spares.swap_remove(index).file;
            }
            let all = || self.kept.iter().chain(&self.spares);
            let promised: u64 =
                self.kept.iter().filter(|it| !it.is_written).map(|it| it.bytes).sum();
            let spare = spare_memory(all().map(|it| it.bytes).sum::<u64>() - promised);

            match (spare.filter(|&spare| spare < promised + bytes), self.span_before(part.version))
            {
                (None, _) => {
                    self.spares.retain(|it| it.slot != slot || is_open(it));
                    break MemoryFile::create()?;
                }
                _ if !self.spares.iter().all(is_open) => self.spares.retain(is_open),
                _ if all().any(is_open) => return Ok(vec![]),
                (_, Some([_, newest])) => self.give_up(|it| it == newest),
                (Some(spare), None) => bail!(
                    "it needs {} MiB or more, and the host has {} MiB to spare",
                    (promised + bytes).div_ceil(1 << 20),
                    spare >> 20
                ),
            }
        };
        let backup = Backup { part, slot, is_written: false, bytes, file };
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

#[test]
fn a_backup_that_is_being_saved_is_neither_written_over_nor_counted_as_free() {
    let version = |step| StateVersion { generation: 1, step };
    let make = |backups: &mut Backups, step, memory: u64| {
        let part = Some(StatePart::whole(version(step)).into());
        let wanted = BackupWanted { part, bytes: 10 };
        let file = backups.begin(0, wanted, |used| Some(memory - used)).unwrap().pop()?;
        backups.on_request(0, Request::Written(version(step).into()));
        backups.on_request(0, Request::Complete(version(step).into()));
        Some(file.path)
    };
    for memory in [10, 20] {
        let backups = &mut Backups::default();
        let first = make(backups, 1, memory).unwrap();
        (0..2).for_each(|slot| _ = backups.on_request(slot, Request::Listing(version(1).into())));
        let second = make(backups, 2, memory);
        assert!(second.is_some() == (memory == 20) && second.as_ref() != Some(&first));
        backups.on_request(0, Request::Closed(version(1).into()));
        assert_eq!(make(backups, 3, memory), None);
        assert_eq!(backups.parts(), [StatePart::whole(version(memory / 10))]);
        backups.on_exit(1);
        assert_eq!(make(backups, 4, memory), Some(first));
    }
}
