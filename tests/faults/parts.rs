//! Checkpoints in parts, which the test writes in place of ranks and collects from real workers.

use std::fs;
use std::ops::Range;

use coord_checkpoint::{FilePart, Part, Progress, TENSOR_FILES, Tensor, TensorFile};
use coord_cluster::files::Collection;
use coord_cluster::pool::{ClusterSpec, HostPool};
use coord_folder::JobFolder;
use coord_folder::checkpoints::Checkpoints;
use coord_job::{PieceSet, StateVersion};
use coord_os::files::Durability;

use crate::support::{Sandbox, Worker};

const VERSION: StateVersion = StateVersion { generation: 2, step: 7 };
const ROWS: usize = 6;
/// A row takes more than one chunk of a transfer.
const WIDTH: usize = 300_000;
const JOB: &str = "job";

fn values(file: usize, rows: Range<usize>) -> Vec<f32> {
    (rows.start * WIDTH..rows.end * WIDTH).map(|index| (2 * index + file) as f32).collect()
}

fn part_folder(host: usize) -> String {
    format!("state-{host}/jobs-1/{JOB}/{}", VERSION.part_folder())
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

struct Cluster {
    workers: Vec<Worker>,
    sandbox: Sandbox,
}

impl Cluster {
    /// A worker for each of the flags.
    fn start(flags: &[&str]) -> Self {
        let sandbox = Sandbox::new();
        let start = |(host, flags)| {
            sandbox.worker(&format!("state-{host}"), &format!("--cpu_slots 1 {flags}"))
        };
        let workers: Vec<_> = flags.iter().enumerate().map(start).collect();
        sandbox.write_hosts(&workers.iter().collect::<Vec<_>>());
        Self { workers, sandbox }
    }

    /// Holds the workers, gives each its rows, calls `meddle`, and collects into `out`.
    fn collect(&self, rows: &[&[usize]], meddle: impl FnOnce(&JobFolder)) -> anyhow::Result<()> {
        let sandbox = &self.sandbox;
        let folder = JobFolder::claim(&sandbox.path("out")).unwrap();
        let spec = ClusterSpec {
            hosts: coord_cluster::hosts::read(&sandbox.path("hosts.txt")).unwrap(),
            hosts_file: None,
            keys_folder: sandbox.path("config/coord/keys"),
            request: Default::default(),
        };
        let outcome = coord_os::runtime::block_on(async {
            let pool =
                HostPool::<()>::attach(&spec, JOB.into(), &folder.path(), |_, _| false).await?;
            for (host, rows) in rows.iter().enumerate() {
                rows.iter().for_each(|&row| write_row(sandbox, host, row));
            }
            meddle(&folder);
            let collection = Collection {
                hosts: pool.hosts.iter().map(|host| host.files().unwrap()).collect(),
                is_in_parts: true,
                version: VERSION,
                checkpoints: Checkpoints::new(&folder, vec![])?,
                folder: folder.location(),
            };
            collection.run().await
        });
        assert_eq!(sandbox.path("out/checkpoint-7").exists(), outcome.is_ok());
        outcome
    }

    #[track_caller]
    fn assert_collected(&self) {
        let saved = self.sandbox.path("out/checkpoint-7");
        assert_eq!(coord_checkpoint::verify(&saved).unwrap(), VERSION.step);
        assert_eq!(self.sandbox.list("out/checkpoint-7").len(), coord_checkpoint::FILES.len());
        for (at, name) in TENSOR_FILES.iter().enumerate() {
            let mut found = vec![0.0; ROWS * WIDTH];
            let mut file = TensorFile::open(&saved.join(name)).unwrap();
            file.read("table", &[ROWS, WIDTH], &mut found).unwrap();
            assert!(found == values(at, 0..ROWS), "{name}");
        }
    }
}

#[track_caller]
fn assert_fails(outcome: anyhow::Result<()>, phrase: &str, is_folders_fault: bool) {
    let error = outcome.unwrap_err();
    assert!(format!("{error:#}").contains(phrase), "{error:#}");
    assert_eq!(error.chain().any(|cause| cause.is::<std::io::Error>()), is_folders_fault);
}

#[test]
fn parts_from_several_hosts_make_one_checkpoint_and_no_extent_is_fetched_twice() {
    let cluster = Cluster::start(&["", "", ""]);
    // The second copy of the last row would spoil the checkpoint.
    let rows: [&[usize]; 3] = [&[0, 2, 5], &[1, 3, 4, 5], &[0]];
    cluster.collect(&rows, |_| damage(&cluster.sandbox, 1)).unwrap();
    cluster.assert_collected();
}

#[test]
fn a_part_that_is_missing_or_damaged_is_the_workers_fault() {
    let halves: [&[usize]; 2] = [&[0, 1, 2], &[3, 4, 5]];
    let cluster = Cluster::start(&["", ""]);
    let missing = format!("the part on {}: ", cluster.workers[1].name());
    assert_fails(cluster.collect(&halves[..1], |_| {}), &missing, false);

    let cluster = Cluster::start(&["", ""]);
    assert_fails(cluster.collect(&[&[0, 1], &[3, 4, 5]], |_| {}), "no rank has written", false);

    let cluster = Cluster::start(&["", ""]);
    assert_fails(cluster.collect(&halves, |_| damage(&cluster.sandbox, 1)), "is damaged", false);

    let cluster = Cluster::start(&["", ""]);
    let cut = |_: &_| cluster.sandbox.write(&format!("{}/{}", part_folder(0), TENSOR_FILES[1]), "");
    assert_fails(cluster.collect(&halves, cut), "it is cut short", false);
}

#[test]
fn a_draft_that_cannot_be_made_is_the_folders_fault() {
    let cluster = Cluster::start(&["", ""]);
    let block = |folder: &JobFolder| fs::write(folder.scratch().join("checkpoint-7"), "").unwrap();
    assert_fails(cluster.collect(&[&[0, 1, 2], &[3, 4, 5]], block), "cannot create", true);
}
