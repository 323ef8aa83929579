//! Real workers whose metrics tell which way the bytes went.

use std::io::Write;
use std::net::TcpStream;

use coord_cluster::files::RemoteFiles;
use coord_cluster::pool::{ClusterSpec, HostPool};
use coord_folder::JobFolder;

use super::{Sandbox, Worker, wait_until};

pub const STREAM_ONLY: &str = "--stream_only";
/// The name on the workers of the job that [`Cluster::hold`] stands in for.
const JOB: &str = "job";

pub struct Cluster {
    pub workers: Vec<Worker>,
    pub sandbox: Sandbox,
}

impl Cluster {
    /// A worker for each of the flags, all in `hosts.txt`. Their umask is not the coordinator's.
    pub fn start(sandbox: Sandbox, flags: &[&str]) -> Self {
        let start = |(host, flags)| {
            let mut command = sandbox.command("sh", "-c");
            command.arg(format!(
                "umask 013 && exec \"$0\" --listen 127.0.0.1:0 --state_dir state-{host} \
                 --cpu_slots 1 --metrics_listen 127.0.0.1:0 {flags} 2>worker-{host}.log"
            ));
            command.arg(env!("CARGO_BIN_EXE_coord-worker"));
            Worker::start(command)
        };
        let workers: Vec<_> = flags.iter().enumerate().map(start).collect();
        sandbox.write_hosts(&workers.iter().collect::<Vec<_>>());
        Self { workers, sandbox }
    }

    /// The bytes of this kind that have gone round the coordinator, for each host.
    pub fn direct(&self, kind: &str) -> Vec<u64> {
        let after = |text: &str, mark: &str, end: char| {
            Some(text.split_once(mark)?.1.split_once(end)?.0.to_owned())
        };
        let of_host = |host| {
            let log = || String::from_utf8(self.sandbox.read(&format!("worker-{host}.log")));
            let address = || after(&log().unwrap(), "metrics are at http://", '/');
            wait_until("the metrics' address", || address().is_some());
            let mut stream = TcpStream::connect(address().unwrap()).unwrap();
            write!(stream, "GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
            let name = format!("\ncoord_worker_direct_bytes_total{{kind=\"{kind}\"}} ");
            after(&std::io::read_to_string(stream).unwrap(), &name, '\n').unwrap().parse().unwrap()
        };
        (0..self.workers.len()).map(of_host).collect()
    }

    /// Of the job that [`Self::hold`] stands in for.
    pub fn on_worker(host: usize, folder: &str) -> String {
        format!("state-{host}/jobs-1/{JOB}/{folder}")
    }

    /// Holds the workers during `work`, as the coordinator of a job in `out` does.
    pub fn hold<T>(&self, work: impl AsyncFnOnce(Vec<RemoteFiles>, &JobFolder) -> T) -> T {
        let folder = JobFolder::claim(&self.sandbox.path("out")).unwrap();
        let spec = ClusterSpec {
            hosts: coord_cluster::hosts::read(&self.sandbox.path("hosts.txt")).unwrap(),
            hosts_file: None,
            keys_folder: self.sandbox.path("config/coord/keys"),
            request: Default::default(),
        };
        let mut result = None;
        let holding = async {
            let path = folder.path();
            let pool = HostPool::<()>::attach(&spec, JOB.into(), &path, |_, _| false).await?;
            let hosts = pool.hosts.iter().map(|host| host.files().unwrap()).collect();
            result = Some(work(hosts, &folder).await);
            Ok(())
        };
        coord_os::runtime::block_on(holding).unwrap();
        result.unwrap()
    }
}
