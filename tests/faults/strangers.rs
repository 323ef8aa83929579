//! Callers that a worker must turn away while its job goes on.

use std::io::{Read, Write};
use std::net::TcpStream;

use coord_proto::wire::worker_client::WorkerClient;
use coord_proto::wire::{Empty, JobId, Open, ToWorker, to_worker};
use coord_proto::{MAX_MESSAGE_BYTES, PROTOCOL_VERSION};
use coord_transport::{Keys, Role};
use tokio_stream::StreamExt;
use tonic::Code;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

use crate::support::job::Job;
use crate::support::{Sandbox, Worker};

fn without_a_key(sandbox: &Sandbox, worker: &Worker) -> Channel {
    let authority = Certificate::from_pem(sandbox.read("keys/worker/ca.pem"));
    let tls = ClientTlsConfig::new().domain_name("coord-worker").ca_certificate(authority);
    Endpoint::from_shared(format!("https://{}", worker.name()))
        .unwrap()
        .tls_config(tls)
        .unwrap()
        .connect_lazy()
}

fn with_key(sandbox: &Sandbox, worker: &Worker, role: Role) -> Channel {
    coord_transport::connect(&worker.name(), &Keys::load(&sandbox.path("keys"), role).unwrap())
        .unwrap()
}

#[tokio::test]
async fn a_job_is_unharmed_by_callers_without_the_key_and_by_bad_messages() {
    let sandbox = Sandbox::with_shards(2);
    sandbox.coord("keys keys").succeeds();
    let worker = sandbox.worker("a", "--cpu-slots 2 --keys keys");
    sandbox.write_hosts(&[&worker]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt --keys keys");
    let pids = job.trains_on(2, &[]);
    let record: serde_json::Value =
        serde_json::from_slice(&sandbox.read("out/cluster.json")).unwrap();
    let id = record["job"].as_str().unwrap().to_owned();

    for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0x16, 3, 1, 0xff, 0xff], &[0xff; 100_000]] {
        let mut socket = TcpStream::connect(worker.name()).unwrap();
        let _ = socket.write_all(bytes);
        let mut answer = vec![];
        let _ = socket.read_to_end(&mut answer);
        assert!(answer.len() <= 7, "more than a TLS alert came back");
    }
    for channel in [without_a_key(&sandbox, &worker), with_key(&sandbox, &worker, Role::Worker)] {
        let mut client = WorkerClient::new(channel);
        assert!(client.describe(Empty {}).await.is_err());
        assert!(client.dismiss(JobId { id: id.clone() }).await.is_err());
    }

    let mut client = WorkerClient::new(with_key(&sandbox, &worker, Role::Coordinator));
    let oversized = client.dismiss(JobId { id: "x".repeat(MAX_MESSAGE_BYTES + 1) }).await;
    assert!(oversized.is_err_and(|status| status.code() != Code::FailedPrecondition));
    let open = |job: &str| Open { protocol: PROTOCOL_VERSION, job: job.into(), ..Open::default() };
    let firsts = [
        None,
        Some(to_worker::Message::Kill(0)),
        Some(to_worker::Message::Open(open(&id))),
        Some(to_worker::Message::Open(open("../x"))),
    ];
    for message in firsts {
        let requests = tokio_stream::once(ToWorker { message }).chain(tokio_stream::pending());
        assert_eq!(client.attach(requests).await.unwrap_err().code(), Code::FailedPrecondition);
    }

    assert_eq!(job.trains_on(2, &[]), pids);
    assert_eq!(job.events("join").len(), 2);
    job.stop();
}
