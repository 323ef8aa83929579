//! Weights and data go round the coordinator where a worker can reach them, and through it otherwise.

use std::fs;
use std::os::unix::fs::MetadataExt;

use coord_cluster::files::send_state;

use crate::support::cluster::{Cluster, STREAM_ONLY};
use crate::support::{Sandbox, wait_until};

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
    for (kind, least) in [("checkpoints", 2 * state), ("weights", weights / 2 + state)] {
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
