use std::fs;
use std::path::Path;

use coord_checkpoint::{FILES, MANIFEST_FILE, WEIGHTS_FILE};
use coord_folder::checkpoints::steps_in;
use coord_folder::retention::SoundSteps;
use coord_folder::{JobFolder, Retention};
use coord_job::checkpoint_folder;
use coord_os::files::Durability;
use coord_store::{Bucket, Url};
use tempfile::TempDir;

use crate::contents::Contents;
use crate::{Mirror, Owner, Place, Pusher};

const JOB: &str = include_str!("../../../tests/fixtures/job-version-2/job/job.json");

/// A machine's working folder for the one job in `bucket`.
struct Machine {
    place: Place,
    folder: JobFolder,
    _root: TempDir,
}

impl Machine {
    fn new(bucket: &Bucket) -> Self {
        let root = tempfile::tempdir().unwrap();
        let url = Url::parse("s3://b/job").unwrap().unwrap();
        let place = Place { bucket: bucket.clone(), url, folder: root.path().into() };
        Self { folder: JobFolder::claim(root.path()).unwrap(), place, _root: root }
    }

    fn start(&self, kept: Option<usize>) -> Pusher {
        let retention = Retention::new(kept, None);
        retention.note_sound(SoundSteps { last: u64::MAX, before_divergences: vec![] });
        self.start_with(retention)
    }

    fn start_with(&self, retention: Retention) -> Pusher {
        fs::write(self.place.folder.join("job.json"), JOB).unwrap();
        Pusher::new(self.place.clone(), Owner::new(), retention).unwrap()
    }

    fn save(&self, step: u64) {
        fs::write(self.place.folder.join("metrics.jsonl"), format!("{{\"step\":{step}}}\n"))
            .unwrap();
        write_checkpoint(&self.place.folder.join(checkpoint_folder(step)), step);
    }

    fn pull(&self) -> anyhow::Result<Vec<u64>> {
        Mirror::at(self.place.clone())
            .pull(&self.folder)
            .and_then(|()| steps_in(&self.place.folder))
    }

    fn object(&self, step: u64, name: &str) -> Url {
        self.place.url.join(&checkpoint_folder(step)).unwrap().join(name).unwrap()
    }

    fn in_bucket(&self) -> Vec<u64> {
        Contents::list(&self.place).unwrap().steps().into_iter().collect()
    }
}

/// The manifest does not cover itself, so a stored checkpoint serves for any step.
fn write_checkpoint(folder: &Path, step: u64) {
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/job-version-2/job");
    fs::create_dir(folder).unwrap();
    for name in FILES {
        fs::copy(Path::new(stored).join("checkpoint-2").join(name), folder.join(name)).unwrap();
    }
    let path = folder.join(MANIFEST_FILE);
    let mut manifest: serde_json::Value =
        serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    manifest["step"] = step.into();
    fs::write(path, manifest.to_string()).unwrap();
}

#[test]
fn a_backlog_is_sent_newest_first_and_only_then_leaves_the_folder() {
    let machine = Machine::new(&Bucket::in_memory());
    let mut pusher = machine.start(None);
    (2..=6).for_each(|step| machine.save(step));
    pusher.push_changes().unwrap();
    assert_eq!((machine.in_bucket(), steps_in(&machine.place.folder).unwrap().len()), (vec![6], 5));
    pusher.push_the_rest().unwrap();
    assert_eq!(machine.in_bucket(), [2, 3, 4, 5, 6]);
    assert_eq!(steps_in(&machine.place.folder).unwrap(), [5, 6]);
}

#[test]
fn settings_are_sent_again_only_when_they_are_replaced() {
    let machine = Machine::new(&Bucket::in_memory());
    let mut pusher = machine.start(None);
    let Place { bucket, url, .. } = &machine.place;
    let url = url.join("cluster.json").unwrap();
    for contents in [b"1", b"2"] {
        machine.folder.replace_file("cluster.json", contents, Durability::Cached).unwrap();
        pusher.push_changes().unwrap();
        assert_eq!(bucket.get(&url).unwrap().unwrap(), contents);
        bucket.try_delete(&url).unwrap();
        (0..2).for_each(|_| pusher.push_changes().unwrap());
        assert_eq!(bucket.get(&url).unwrap(), None);
    }
}

#[test]
fn another_machine_resumes_from_the_newest_checkpoint_that_is_whole_and_sound() {
    let bucket = Bucket::in_memory();
    let first = Machine::new(&bucket);
    let mut pusher = first.start(Some(3));
    for step in 2..=5 {
        first.save(step);
        pusher.push_changes().unwrap();
    }
    assert_eq!(first.in_bucket(), [3, 4, 5]);
    bucket.try_delete(&first.object(5, MANIFEST_FILE)).unwrap();
    bucket.put(&first.object(4, WEIGHTS_FILE), b"damaged".into()).unwrap();

    let second = Machine::new(&bucket);
    assert_eq!(second.pull().unwrap(), [3]);
    assert!(second.place.folder.join("metrics.jsonl").exists());
    let mut successor = second.start(Some(3));
    second.save(4);
    successor.push_changes().unwrap();
    assert_eq!(Machine::new(&bucket).pull().unwrap(), [4]);

    first.save(6);
    assert!(pusher.push_changes().unwrap_err().to_string().contains("has taken s3://b/job over"));
    assert!(!first.in_bucket().contains(&6));
}

#[test]
fn the_bucket_keeps_the_last_sound_checkpoint_whichever_machine_goes_on() {
    let bucket = Bucket::in_memory();
    let diverged = SoundSteps { last: 3, before_divergences: vec![3] };
    for (steps, sound, expected) in [
        (2..=6, Some(&diverged), vec![3, 6]),
        (7..=7, None, vec![3, 6, 7]),
        (8..=8, Some(&diverged), vec![3, 8]),
    ] {
        let machine = Machine::new(&bucket);
        let retention = Retention::new(Some(1), None);
        sound.into_iter().for_each(|sound| retention.note_sound(sound.clone()));
        machine.pull().unwrap();
        let mut pusher = machine.start_with(retention);
        steps.for_each(|step| machine.save(step));
        pusher.push_the_rest().unwrap();
        assert_eq!(machine.in_bucket(), expected);
    }
}

#[test]
fn a_diverged_jobs_bucket_gives_its_last_sound_weights() {
    let machine = Machine::new(&Bucket::in_memory());
    (2..=4).for_each(|step| machine.save(step));
    machine.start(None).push_the_rest().unwrap();
    let Place { bucket, url, .. } = &machine.place;
    let newest = || Ok(super::newest_checkpoint(bucket, url)?.unwrap().file_name().to_owned());
    assert_eq!(newest().unwrap(), "checkpoint-4");
    for (last_sound_step, expected) in [(3, Some("checkpoint-3")), (1, None)] {
        let mut status = serde_json::to_value(coord_folder::status::Status::default()).unwrap();
        status["diverged"] = serde_json::json!({ "last_sound_step": last_sound_step });
        bucket.put(&url.join("status.json").unwrap(), status.to_string().into()).unwrap();
        let found: anyhow::Result<_> = newest();
        assert_eq!(found.ok().as_deref(), expected);
    }
}

#[test]
fn a_bucket_is_not_mixed_up_with_another_job_of_the_same_recipe() {
    let bucket = Bucket::in_memory();
    let name = |machine: &Machine, id: &str| {
        let mut job: serde_json::Value = serde_json::from_str(JOB).unwrap();
        (job["id"], job["anonymous_up_to"]) = (id.into(), 2.into());
        fs::write(machine.place.folder.join("job.json"), job.to_string()).unwrap();
    };
    let refusal = |machine: &Machine| format!("{:#}", machine.pull().unwrap_err());
    let first = Machine::new(&bucket);
    let other = Machine::new(&bucket);
    let mut pusher = first.start(None);
    name(&first, "first");
    first.save(2);
    pusher.push_changes().unwrap();
    assert_eq!(Machine::new(&bucket).pull().unwrap(), [2]);

    name(&other, "other");
    assert!(refusal(&other).contains("different job than its working folder"));
    first.save(3);
    pusher.push_changes().unwrap();
    assert!(refusal(&Machine::new(&bucket)).starts_with("s3://b/job/checkpoint-3 was saved by"));
}

#[test]
fn results_that_cannot_be_resumed_are_not_trained_over() {
    let bucket = Bucket::in_memory();
    let first = Machine::new(&bucket);
    first.save(2);
    first.start(None).push_the_rest().unwrap();
    let refusal = |machine: &Machine| format!("{:#}", machine.pull().unwrap_err());

    let other = Machine::new(&bucket);
    fs::write(other.place.folder.join("job.json"), JOB.replace("\"seed\": ", "\"seed\": 1"))
        .unwrap();
    assert!(refusal(&other).contains("different job than its working folder"));
    bucket.put(&first.object(2, WEIGHTS_FILE), vec![]).unwrap();
    assert!(refusal(&Machine::new(&bucket)).contains("no whole checkpoint"));
    bucket.try_delete(&first.place.url.join("job.json").unwrap()).unwrap();
    assert!(refusal(&Machine::new(&bucket)).contains("has results but no job.json"));
}

#[test]
fn a_damaged_checkpoint_in_the_folder_never_displaces_a_sound_one() {
    let machine = Machine::new(&Bucket::in_memory());
    machine.save(2);
    machine.start(Some(1)).push_changes().unwrap();
    machine.save(3);
    fs::write(machine.place.folder.join(checkpoint_folder(3)).join(WEIGHTS_FILE), "").unwrap();
    assert_eq!(machine.pull().unwrap(), [2]);
    machine.start(Some(1)).push_the_rest().unwrap();
    assert_eq!(machine.in_bucket(), [2]);
}

#[tokio::test]
async fn a_folder_that_was_not_uploaded_stays_and_a_late_launch_is_refused() {
    let bucket = Bucket::in_memory();
    let [first, late] = [(); 2].map(|()| Machine::new(&bucket));
    let [mut mirror, mut too_late] = [&first, &late].map(|machine| {
        let mut mirror = Mirror::at(machine.place.clone());
        mirror.pull(&machine.folder).map(|()| mirror).unwrap()
    });
    mirror.start(true, Retention::default()).await.unwrap();
    drop(first.start(None));
    first.save(2);
    assert!(format!("{:#}", mirror.finish(false).await.unwrap_err()).contains("work stays in"));
    assert_eq!((first.in_bucket(), steps_in(&first.place.folder).unwrap()), (vec![], vec![2]));

    mirror.pull(&first.folder).unwrap();
    mirror.start(true, Retention::default()).await.unwrap();
    mirror.finish(false).await.unwrap();
    assert_eq!((first.in_bucket(), first.place.folder.exists()), (vec![2], false));
    assert!(
        too_late
            .start(true, Retention::default())
            .await
            .unwrap_err()
            .to_string()
            .contains("another launch")
    );
}

#[test]
fn an_owner_of_either_format_version_is_read() {
    let place = Machine::new(&Bucket::in_memory()).place;
    let stored = include_str!("../../../tests/fixtures/owner-version-1.json");
    place.bucket.put(&place.url.join("owner.json").unwrap(), stored.into()).unwrap();
    assert_eq!(Owner::read(&place).unwrap().unwrap().machine, "gpu1");
    let ended = include_str!("../../../tests/fixtures/owner-version-2.json");
    place.bucket.put(&place.url.join("owner.json").unwrap(), ended.into()).unwrap();
    assert!(Owner::read(&place).unwrap().is_none());
}

#[tokio::test]
async fn a_failed_job_keeps_only_what_the_bucket_lacks() {
    let machine = Machine::new(&Bucket::in_memory());
    let mut mirror = Mirror::at(machine.place.clone());
    let with_worker = machine.place.folder.join(".coord-worker");
    mirror.start(true, Retention::default()).await.unwrap();
    machine.save(2);
    write_checkpoint(&with_worker, 3);
    mirror.finish(true).await.unwrap();
    assert_eq!((machine.in_bucket(), steps_in(&machine.place.folder).unwrap()), (vec![2], vec![]));
    assert!(with_worker.join(WEIGHTS_FILE).exists());
}
