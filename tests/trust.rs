//! Who may command a worker, and which workers a coordinator accepts.

mod support;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use coord_proto::PROTOCOL_VERSION;
use coord_proto::wire::transfers_client::TransfersClient;
use coord_proto::wire::worker_client::WorkerClient;
use coord_proto::wire::worker_server::{Worker, WorkerServer};
use coord_proto::wire::{
    Adopt, CopyOut, Description, Dismissal, Empty, FileChunk, FileExtents, FromWorker, JobFile,
    JobId, Open, Start, Supervision, ToWorker, from_worker, to_worker,
};
use coord_transport::{Keys, Role};
use support::Sandbox;
use tokio_stream::StreamExt;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic::{Request, Response, Status, Streaming};

#[test]
fn a_worker_with_the_wrong_key_refused() {
    let sandbox = Sandbox::with_shards(1);
    sandbox.coord("keys theirs").succeeds();
    let worker = sandbox.worker("state", "--cpu-slots 1 --keys theirs");
    sandbox.write_hosts(&[&worker]);
    sandbox.launch("--output_dir out --nodes hosts.txt").refused(&[
        &worker.name(),
        "wrong key",
        "coord keys",
    ]);
    sandbox
        .launch("--output_dir out --nodes hosts.txt --keys theirs/worker")
        .refused(&["holds no coordinator key"]);
}

#[test]
fn a_workers_key_cannot_command_a_worker() {
    let sandbox = Sandbox::with_shards(1);
    sandbox.coord("keys cluster").succeeds();
    let worker = sandbox.worker("state", "--cpu-slots 1 --keys cluster");
    sandbox.write_hosts(&[&worker]);
    fs::create_dir(sandbox.path("renamed")).unwrap();
    for (from, to) in
        [("ca.pem", "ca.pem"), ("worker.pem", "coordinator.pem"), ("worker.key", "coordinator.key")]
    {
        sandbox.write(&format!("renamed/{to}"), sandbox.read(&format!("cluster/worker/{from}")));
    }
    sandbox
        .launch("--output_dir out --nodes hosts.txt --keys renamed")
        .refused(&[&worker.name(), "wrong key"]);
    sandbox
        .launch("--output_dir out --nodes hosts.txt --keys cluster --num_train_steps 1")
        .succeeds();
}

#[test]
fn keys_are_private_never_replaced_and_needed_beyond_loopback() {
    let sandbox = Sandbox::new();
    sandbox.coord("keys cluster").succeeds();
    let key = sandbox.read("cluster/worker/worker.key");
    assert_eq!(
        fs::metadata(sandbox.path("cluster/worker/worker.key")).unwrap().permissions().mode()
            & 0o777,
        0o600
    );
    sandbox.coord("keys cluster").refused(&["exists"]);
    assert_eq!(sandbox.read("cluster/worker/worker.key"), key);

    sandbox
        .spawn(sandbox.worker_command("state", "--listen 0.0.0.0:0"))
        .wait()
        .refused(&["needs --keys", "coord keys"]);
    let _first = sandbox.worker("state", "");
    sandbox
        .spawn(sandbox.worker_command("state", ""))
        .wait()
        .refused(&["another worker is using", "--state-dir"]);
}

#[tokio::test]
async fn a_worker_serves_only_its_coordinator_its_job_folder_and_its_own_gpus() {
    let sandbox = Sandbox::new();
    sandbox.coord("keys cluster").succeeds();
    let worker = sandbox.worker("state", "--cpu-slots 1 --keys cluster");

    let authority = Certificate::from_pem(sandbox.read("cluster/worker/ca.pem"));
    let no_key = ClientTlsConfig::new().domain_name("coord-worker").ca_certificate(authority);
    let channel = Endpoint::from_shared(format!("https://{}", worker.name()))
        .unwrap()
        .tls_config(no_key)
        .unwrap()
        .connect_lazy();
    assert!(WorkerClient::new(channel).describe(Empty {}).await.is_err());

    let keys = Keys::load(&sandbox.path("cluster"), Role::Coordinator).unwrap();
    let mut client = WorkerClient::new(coord_transport::connect(&worker.name(), &keys).unwrap());
    let requests = |protocol| {
        let open = to_worker::Message::Open(Open {
            protocol,
            attachment: "ours".into(),
            owner: "a test".into(),
            job: "test".into(),
        });
        let start = to_worker::Message::Start(Start {
            gpus: vec!["GPU-of-another".into()],
            ..Start::default()
        });
        let supervision =
            Some(Supervision { heartbeat_timeout_ms: 600_000, ..Supervision::default() });
        let adopt = to_worker::Message::Adopt(Adopt { supervision, ..Adopt::default() });
        tokio_stream::iter([open, adopt, start].map(|message| ToWorker { message: Some(message) }))
            .chain(tokio_stream::pending())
    };
    assert!(
        client
            .attach(requests(PROTOCOL_VERSION + 1))
            .await
            .unwrap_err()
            .message()
            .contains("protocol version")
    );
    let mut replies = client.attach(requests(PROTOCOL_VERSION)).await.unwrap().into_inner();
    let why = loop {
        match replies.message().await.unwrap().unwrap().message.unwrap() {
            from_worker::Message::NotStarted(why) => break why,
            from_worker::Message::Alive(_)
            | from_worker::Message::GpuReadings(_)
            | from_worker::Message::Holdings(_)
            | from_worker::Message::Backups(_) => {}
            other => panic!("{other:?}"),
        }
    };
    assert!(why.contains("GPU-of-another"), "{why}");

    let cases = [
        ("ours", "..", "worker.lock", "plain file name"),
        ("ours", "x", "../../worker.lock", "plain file name"),
        ("theirs", "x", "y", "not attached"),
    ];
    let mut client = TransfersClient::new(coord_transport::connect(&worker.name(), &keys).unwrap());
    for (attachment, folder, name, complaint) in cases {
        let file =
            JobFile { attachment: attachment.into(), folder: folder.into(), name: name.into() };
        let file = FileExtents { file: Some(file), extents: vec![] };
        assert!(client.get_extents(file).await.unwrap_err().message().contains(complaint));
    }
    let grant = sandbox.path("bert.json").into_os_string().into_encoded_bytes();
    let request = CopyOut { attachment: "ours".into(), grant, files: vec![] };
    assert!(client.copy_out(request).await.unwrap_err().message().contains("no grant"));
}

struct NewerWorker;

#[tonic::async_trait]
impl Worker for NewerWorker {
    type AttachStream = tokio_stream::Empty<tonic::Result<FromWorker>>;

    async fn describe(&self, _: Request<Empty>) -> tonic::Result<Response<Description>> {
        Ok(Response::new(Description {
            protocol: 99,
            release: "9.9.9".into(),
            ..Description::default()
        }))
    }

    async fn attach(
        &self,
        _: Request<Streaming<ToWorker>>,
    ) -> tonic::Result<Response<Self::AttachStream>> {
        Err(Status::unknown("not expected"))
    }

    async fn dismiss(&self, _: Request<JobId>) -> tonic::Result<Response<Dismissal>> {
        Err(Status::unknown("not expected"))
    }

    async fn put_file(&self, _: Request<Streaming<FileChunk>>) -> tonic::Result<Response<Empty>> {
        Err(Status::unknown("not expected"))
    }
}

#[tokio::test]
async fn a_worker_of_another_protocol_version_refused() {
    let sandbox = Sandbox::with_shards(1);
    sandbox.coord("keys cluster").succeeds();
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    sandbox.write("hosts.txt", format!("127.0.0.1 port={}", incoming.local_addr().unwrap().port()));
    let server = coord_transport::server(
        &Keys::load(&sandbox.path("cluster"), Role::Worker).unwrap(),
        [127, 0, 0, 1].into(),
    )
    .unwrap();
    tokio::spawn(server.serve_with_incoming(WorkerServer::new(NewerWorker), incoming));
    let ended = tokio::task::spawn_blocking(move || {
        sandbox.launch("--output_dir out --nodes hosts.txt --keys cluster")
    });
    ended.await.unwrap().refused(&[
        "127.0.0.1",
        "release 9.9.9",
        "protocol version 99",
        "same release",
    ]);
}
