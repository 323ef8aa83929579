//! The two ends of a connection. Both present a certificate, and there is no other mode.

use std::error::Error;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use tonic::transport::{
    Certificate, Channel, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig,
};

use crate::{Keys, Role};

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(5);
/// A peer that leaves a ping unanswered for `PING_DEADLINE` counts as gone.
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_DEADLINE: Duration = Duration::from_secs(25);
/// Bytes in flight on one stream: enough to fill 10 Gbit/s at a few milliseconds.
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 4 * STREAM_WINDOW;

/// On loopback the kernel tells of a peer's death, so no pings are sent, and a coordinator that
/// is merely paused keeps its job.
pub fn server(keys: &Keys, listen: IpAddr) -> Result<Server> {
    let tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(&keys.certificate, &keys.key))
        .client_ca_root(Certificate::from_pem(&keys.authority))
        .timeout(HANDSHAKE_DEADLINE);
    Ok(Server::builder()
        .tls_config(tls)
        .with_context(|| keys.damaged())?
        .http2_keepalive_interval((!listen.is_loopback()).then_some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_DEADLINE))
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW))
}

/// A channel to the worker at `address` (`host:port`), which dials when it is first used.
pub fn connect(address: &str, keys: &Keys) -> Result<Channel> {
    let tls = ClientTlsConfig::new()
        .domain_name(Role::Worker.subject())
        .identity(Identity::from_pem(&keys.certificate, &keys.key))
        .ca_certificate(Certificate::from_pem(&keys.authority))
        .timeout(HANDSHAKE_DEADLINE);
    Ok(Endpoint::from_shared(format!("https://{address}"))?
        .tls_config(tls)
        .with_context(|| keys.damaged())?
        .connect_timeout(HANDSHAKE_DEADLINE)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_DEADLINE)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .connect_lazy())
}

/// What a failed call comes down to: its innermost cause, or the message that the peer sent.
pub fn root_cause(status: &tonic::Status) -> String {
    let cause =
        causes(status).last().map_or_else(|| status.message().to_owned(), ToString::to_string);
    // The TLS library's words for a peer that was killed point to its manual.
    if cause.contains("close_notify") { "the connection was closed".into() } else { cause }
}

/// Whether one end turned down the other's certificate. TLS errors arrive here only as text.
pub fn is_key_mismatch(status: &tonic::Status) -> bool {
    let cause = root_cause(status).to_lowercase();
    ["certificate", "received fatal alert"].iter().any(|sign| cause.contains(sign))
}

/// Whether the call failed while dialling or in the handshake. Under TLS 1.3 a server checks the
/// client's certificate only after that, and a client that it turns down may just see it hang up.
pub fn is_unconnected(status: &tonic::Status) -> bool {
    causes(status).any(|cause| cause.is::<tonic::ConnectError>())
}

/// Whether the host answered that nothing listens on the port.
pub fn is_refused(status: &tonic::Status) -> bool {
    let mut errors = causes(status).filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    errors.any(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
}

fn causes(status: &tonic::Status) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(status.source(), |&cause| cause.source())
}
