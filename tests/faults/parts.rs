//! Checkpoints in parts, which the test writes in place of ranks and collects from real workers.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use coord_checkpoint::{FilePart, Part, Progress, TENSOR_FILES, Tensor, TensorFile};
use coord_cluster::files::Collection;
use coord_folder::JobFolder;
use coord_folder::checkpoints::Checkpoints;
use coord_job::{PieceSet, StateVersion};
use coord_os::files::Durability;

use crate::support::Sandbox;
use crate::support::cluster::{Cluster, STREAM_ONLY};

const VERSION: StateVersion = StateVersion { generation: 2, step: 7 };
const ROWS: usize = 6;
/// A row takes more than one chunk of a transfer.
const WIDTH: usize = 300_000;

fn values(file: usize, rows: Range<usize>) -> Vec<f32> {
    (rows.start * WIDTH..rows.end * WIDTH).map(|index| (2 * index + file) as f32).collect()
}

fn part_folder(host: usize) -> String {
    Cluster::on_worker(host, &VERSION.part_folder())
}

/// As a rank does. Each of the two files has one tensor.
fn write_row(sandbox: &Sandbox, host: usize, row: usize) {
    let held = [0, 1].map(|file| values(file, row..row + 1));
    let file = |at: usize| FilePart {
        tensors: vec![("table", &[ROWS, WIDTH])],
        slices: vec![(
            row * WIDTH,
            Tensor {
                name: "table".into(),
                shape: &[1, WIDTH],
                values: &held[at],
                transposed: false,
            },
        )],
    };
    let part = Part {
        progress: Progress { step: VERSION.step, order_version: 1 },
        counters: None,
        algorithms: Default::default(),
        config: &serde_json::json!({}),
        pieces: PieceSet::from_fn(ROWS, |piece| piece == row),
        files: [file(0), file(1)],
    };
    part.write(&sandbox.path(part_folder(host)), Durability::Cached).unwrap();
}

/// Changes the last byte of the weights, and not their receipt.
fn damage(sandbox: &Sandbox, host: usize) {
    let path = format!("{}/{}", part_folder(host), TENSOR_FILES[0]);
    let mut bytes = sandbox.read(&path);
    *bytes.last_mut().unwrap() ^= 1;
    sandbox.write(&path, bytes);
}

/// Gives each worker its rows, calls `meddle`, and collects into `out`.
fn collect(
    cluster: &Cluster,
    rows: &[&[usize]],
    meddle: impl FnOnce(&JobFolder),
) -> anyhow::Result<bool> {
    let outcome = cluster.hold(async |hosts, folder| {
        for (host, rows) in rows.iter().enumerate() {
            rows.iter().for_each(|&row| write_row(&cluster.sandbox, host, row));
        }
        meddle(folder);
        let (checkpoints, folder) = (Checkpoints::new(folder, vec![])?, folder.location());
        Collection { hosts, is_in_parts: true, version: VERSION, checkpoints, folder }.run().await
    });
    assert_eq!(cluster.sandbox.path("out/checkpoint-7").exists(), outcome.is_ok());
    outcome
}

#[track_caller]
fn assert_collected(cluster: &Cluster) {
    let saved = cluster.sandbox.path("out/checkpoint-7");
    assert_eq!(coord_checkpoint::verify(&saved).unwrap(), VERSION.step);
    assert_eq!(cluster.sandbox.list("out/checkpoint-7").len(), coord_checkpoint::FILES.len());
    for (at, name) in TENSOR_FILES.iter().enumerate() {
        let mut found = vec![0.0; ROWS * WIDTH];
        let mut file = TensorFile::open(&saved.join(name)).unwrap();
        file.read("table", &[ROWS, WIDTH], &mut found).unwrap();
        assert!(found == values(at, 0..ROWS), "{name}");
    }
}

#[track_caller]
fn assert_fails(outcome: anyhow::Result<bool>, phrase: &str, is_folders_fault: bool) {
    let error = outcome.unwrap_err();
    assert!(format!("{error:#}").contains(phrase), "{error:#}");
    assert_eq!(error.chain().any(|cause| cause.is::<std::io::Error>()), is_folders_fault);
}

#[test]
fn parts_make_one_checkpoint_by_either_way_and_no_extent_travels_twice() {
    for flags in [[STREAM_ONLY, STREAM_ONLY, STREAM_ONLY], ["", "", ""], ["", STREAM_ONLY, ""]] {
        let cluster = Cluster::start(Sandbox::new(), &flags);
        // The second copy of the last row would spoil the checkpoint.
        let rows: [&[usize]; 3] = [&[0, 2, 5], &[1, 3, 4, 5], &[0]];
        assert!(!collect(&cluster, &rows, |_| damage(&cluster.sandbox, 1)).unwrap());
        assert_collected(&cluster);
        let row_bytes = 2 * 4 * WIDTH as u64;
        let direct = cluster.direct("checkpoints").into_iter().map(|it| it / row_bytes);
        let expected =
            flags.iter().zip([3, 3, 0]).map(|(it, rows)| if it.is_empty() { rows } else { 0 });
        assert!(direct.eq(expected), "{flags:?}");
    }
}

#[test]
fn one_host_with_every_part_links_its_files() {
    let cluster = Cluster::start(Sandbox::new(), &[""]);
    let mut own = None;
    let open =
        |_: &_| own = File::open(cluster.sandbox.path(part_folder(0)).join(TENSOR_FILES[1])).ok();
    assert!(collect(&cluster, &[&[0, 1, 2, 3, 4, 5]], open).unwrap());
    assert_collected(&cluster);
    let saved = cluster.sandbox.path("out/checkpoint-7").join(TENSOR_FILES[1]);
    assert_eq!(saved.metadata().unwrap().ino(), own.unwrap().metadata().unwrap().ino());
}

#[test]
fn a_direct_result_that_fails_its_check_is_streamed() {
    let cluster = Cluster::start(Sandbox::new(), &["", ""]);
    let halves: [&[usize]; 2] = [&[0, 1, 2], &[3, 4, 5]];
    // Only a streamed draft has the checkpoint's name.
    let streamed = format!("checkpoint-7/{} is damaged", TENSOR_FILES[0]);
    assert_fails(collect(&cluster, &halves, |_| damage(&cluster.sandbox, 1)), &streamed, false);
    assert!(!cluster.direct("checkpoints").contains(&0));
}

#[test]
fn a_part_that_is_missing_or_cut_short_is_the_workers_fault() {
    let halves: [&[usize]; 2] = [&[0, 1, 2], &[3, 4, 5]];
    let cluster = Cluster::start(Sandbox::new(), &["", ""]);
    let missing = format!("the part on {}: ", cluster.workers[1].name());
    assert_fails(collect(&cluster, &halves[..1], |_| {}), &missing, false);

    let cluster = Cluster::start(Sandbox::new(), &["", ""]);
    assert_fails(collect(&cluster, &[&[0, 1], &[3, 4, 5]], |_| {}), "no rank has written", false);

    let cluster = Cluster::start(Sandbox::new(), &["", ""]);
    let cut = |_: &_| cluster.sandbox.write(&format!("{}/{}", part_folder(0), TENSOR_FILES[1]), "");
    assert_fails(collect(&cluster, &halves, cut), "it is cut short", false);
}

#[test]
fn a_draft_that_cannot_be_made_is_the_folders_fault() {
    let cluster = Cluster::start(Sandbox::new(), &[STREAM_ONLY, STREAM_ONLY]);
    let block = |folder: &JobFolder| fs::write(folder.scratch().join("checkpoint-7"), "").unwrap();
    assert_fails(collect(&cluster, &[&[0, 1, 2], &[3, 4, 5]], block), "cannot create", true);
}
