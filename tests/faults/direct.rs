//! Weights and data go round the coordinator where a worker can reach them, and through it otherwise.

use std::fs;
use std::os::unix::fs::MetadataExt;

use coord_cluster::files::send_state;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::cluster::{Cluster, STREAM_ONLY};
use crate::support::job::Job;
use crate::support::{Sandbox, send_signal, wait_until};

/// Trains from first weights, resumes, and returns each file of the last checkpoint but its
/// manifest, which names the job, with its owner, group, mode and number of links.
fn train(cluster: &Cluster) -> Vec<(String, Vec<u8>, [u64; 4])> {
    let sandbox = &cluster.sandbox;
    sandbox.launch("--output_dir first --num_train_steps 1").succeeds();
    let first = sandbox.read("first/final/model.safetensors");
    let flags =
        "--nodes hosts.txt --output_dir out --init_checkpoint first/final --lr_scheduler fixed";
    for steps in [2, 4] {
        sandbox.launch(&format!("{flags} --num_train_steps {steps}")).succeeds();
    }
    assert!(sandbox.read("first/final/model.safetensors") == first);
    assert_eq!(coord_checkpoint::verify(&sandbox.path("out/checkpoint-2")).unwrap(), 2);
    let describe = |name: String| {
        let path = sandbox.path("out/checkpoint-4").join(&name);
        let it = path.symlink_metadata().unwrap();
        let access = [it.uid().into(), it.gid().into(), it.mode().into(), it.nlink()];
        (name, fs::read(path).unwrap(), access)
    };
    let names = sandbox.list("out/checkpoint-4").into_iter();
    names.filter(|name| name != coord_checkpoint::MANIFEST_FILE).map(describe).collect()
}

#[test]
fn a_job_gives_the_same_files_directly_as_streamed() {
    let [direct, streamed] =
        ["", STREAM_ONLY].map(|it| Cluster::start(Sandbox::with_shards(2), &[it]));
    assert!(train(&direct) == train(&streamed));
    let size = |name: &str| direct.sandbox.read(name).len() as u64;
    let weights = size("out/checkpoint-2/model.safetensors");
    let state = weights + size("out/checkpoint-2/optimizer.safetensors");
    for (kind, least) in
        [("checkpoints", 2 * state), ("weights", weights / 2 + state), ("blocks", 1000)]
    {
        assert!(direct.direct(kind)[0] >= least, "{kind}");
        assert_eq!(streamed.direct(kind), [0], "{kind}");
    }
}

#[test]
fn links_outlast_the_jobs_folder_and_their_removal_leaves_the_files() {
    let cluster = Cluster::start(Sandbox::new(), &[STREAM_ONLY, "", STREAM_ONLY, ""]);
    let sandbox = &cluster.sandbox;
    let incoming = |host| Cluster::on_worker(host, "incoming-3");
    cluster.hold(async |hosts, folder| {
        let names = ["model.safetensors", "config.json"];
        names.iter().for_each(|name| sandbox.write(&format!("out/{name}"), name));
        let files = names.map(|name| folder.path().join(name));
        let scratch = folder.scratch();
        let sent = send_state(&files, "incoming-3", &hosts[0], &hosts[1..], &scratch).await;
        assert_eq!(sent.unwrap(), [true, false, true]);
        assert_eq!(cluster.direct("weights"), [0, 28, 0, 28]);
        assert!(!sandbox.path(incoming(2)).exists());

        fs::rename(sandbox.path("out"), sandbox.path("moved")).unwrap();
        fs::remove_file(sandbox.path("moved/config.json")).unwrap();
        for (host, name) in [0, 1, 3].into_iter().flat_map(|host| names.map(|it| (host, it))) {
            assert_eq!(sandbox.read(&format!("{}/{name}", incoming(host))), name.as_bytes());
        }

        // A copy takes the place of a link, and is not written through it.
        sandbox.write(names[0], "other");
        hosts[3].put_checkpoint_file(&sandbox.path(names[0]), "incoming-3").await.unwrap();
        assert_eq!(sandbox.read(&format!("{}/{}", incoming(3), names[0])), b"other");

        let holds_a_file = || {
            let open = fs::read_dir(format!("/proc/{}/fd", cluster.workers[1].pid())).unwrap();
            open.flatten().any(|it| it.path().read_link().is_ok_and(|it| it.ends_with(names[0])))
        };
        assert!(holds_a_file());
        fs::remove_dir_all(sandbox.path(incoming(1))).unwrap();
        wait_until("the worker to close the files", || !holds_a_file());
        assert_eq!(sandbox.read("moved/model.safetensors"), names[0].as_bytes());
    });
}

/// Its worker caches nothing, so a new rank has every block read again.
fn reading_directly() -> Cluster {
    let sandbox = Sandbox::with_shards(1);
    sandbox.create_shards("--output_dir many --shards 2 --dupe_factor 40");
    Cluster::start(sandbox, &["--cache_gib 0"])
}

const MANY: &str = "--nodes hosts.txt --input_file many --train_batch_size 32";

#[test]
fn blocks_that_a_worker_no_longer_finds_come_from_the_coordinator() {
    let cluster = reading_directly();
    let mut job = Job::start(&cluster.sandbox, MANY);
    let rank = job.trains_on(1, &[]);
    assert_ne!(cluster.direct("blocks"), [0]);
    fs::rename(cluster.sandbox.path("many"), cluster.sandbox.path("away")).unwrap();
    // Its successor holds no block.
    send_signal(rank[0], Signal::KILL);
    job.trains_on(1, &rank);
    fs::rename(cluster.sandbox.path("away"), cluster.sandbox.path("many")).unwrap();
    job.ends_with_the_same_bits("--input_file many --train_batch_size 32");
}

#[test]
fn a_shard_that_is_damaged_under_a_worker_is_named_by_the_coordinator() {
    let cluster = reading_directly();
    let mut job = Job::start(&cluster.sandbox, MANY);
    let rank = job.trains_on(1, &[]);
    assert_ne!(cluster.direct("blocks"), [0]);
    for name in ["many/shard-00000.tfrecord", "many/shard-00001.tfrecord"] {
        let mut bytes = cluster.sandbox.read(name);
        bytes.iter_mut().skip(20).step_by(1000).for_each(|byte| *byte ^= 1);
        cluster.sandbox.write(name, bytes);
    }
    let _ = kill_process(Pid::from_raw(rank[0] as i32).unwrap(), Signal::KILL);
    job.take_launch().wait().exits(1, &["many/shard-0000", "byte"]);
}
