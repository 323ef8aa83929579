//! A read-only HTTP server. It has a thread of its own and a fixed share of descriptors and time, so
//! that no client can hold up the program that it describes.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use hyper::body::Incoming;
use hyper::http::uri::Authority;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

/// One more closes the oldest, so clients that say nothing cannot keep others out.
const MAX_CONNECTIONS: usize = 32;
const CONNECTION_DEADLINE: Duration = Duration::from_secs(120);
const MAX_REQUEST_BYTES: usize = 32 << 10;
/// After each connection the server rests this long, and as long again as its answers took, up to
/// the second limit.
const SHORTEST_REST: Duration = Duration::from_millis(5);
const LONGEST_REST: Duration = Duration::from_millis(500);
const FORBID_ALL: &str = "default-src 'none'";

pub struct Document {
    pub media_type: &'static str,
    pub body: String,
    /// Its content security policy.
    pub policy: String,
}

impl Document {
    pub fn new(media_type: &'static str, body: String) -> Self {
        Self { media_type, body, policy: FORBID_ALL.into() }
    }
}

/// Gives the document at a path, or `None` if there is none.
type Site = dyn FnMut(&str) -> Result<Option<Document>> + Send;

/// It serves until it is dropped.
pub struct Server {
    address: SocketAddr,
    _alive: oneshot::Sender<()>,
}

impl Server {
    pub fn start(
        listen: SocketAddr,
        site: impl FnMut(&str) -> Result<Option<Document>> + Send + 'static,
    ) -> Result<Self> {
        let listener = std::net::TcpListener::bind(listen)?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let (alive, dropped) = oneshot::channel();
        let is_private = address.ip().to_canonical().is_loopback();
        let handler = Handler { site: Box::new(site), is_private, busy: Duration::ZERO };
        let serve = move || -> Result<()> {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                tokio::spawn(accept(
                    TcpListener::from_std(listener)?,
                    Arc::new(Mutex::new(handler)),
                ));
                let _ = dropped.await;
                Ok(())
            })
        };
        std::thread::Builder::new().name("http".into()).spawn(move || {
            serve().inspect_err(|error| tracing::warn!("cannot serve on {address}: {error:#}"))
        })?;
        Ok(Self { address, _alive: alive })
    }

    /// It ends in a slash.
    pub fn url(&self) -> String {
        format!("http://{}/", self.address)
    }
}

async fn accept(listener: TcpListener, handler: Arc<Mutex<Handler>>) {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        if let Ok((stream, _)) = listener.accept().await {
            open.retain(|connection| !connection.is_finished());
            if open.len() == MAX_CONNECTIONS {
                open.pop_front().inspect(|oldest| oldest.abort());
            }
            open.push_back(tokio::spawn(serve_connection(stream, handler.clone())));
        }
        let busy = std::mem::take(&mut handler.lock().unwrap().busy);
        tokio::time::sleep((SHORTEST_REST + busy).min(LONGEST_REST)).await;
    }
}

/// One request a connection, so that the rest between connections limits requests too.
async fn serve_connection(stream: TcpStream, handler: Arc<Mutex<Handler>>) {
    let service = service_fn(|request| {
        std::future::ready(Ok::<_, Infallible>(handler.lock().unwrap().answer(&request)))
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    let _ = tokio::time::timeout(CONNECTION_DEADLINE, connection).await;
}

struct Handler {
    site: Box<Site>,
    /// On loopback, another name in a request means that a web site has pointed its name at us.
    is_private: bool,
    /// The time spent on answers since the last rest.
    busy: Duration,
}

impl Handler {
    fn answer(&mut self, request: &Request<Incoming>) -> Response<String> {
        let started = Instant::now();
        let (status, document) = match self.find(request) {
            Ok(document) => (StatusCode::OK, document),
            Err((status, why)) => (status, Document::new("text/plain; charset=utf-8", why + "\n")),
        };
        self.busy += started.elapsed();
        Response::builder()
            .status(status)
            .header(header::CONTENT_TYPE, document.media_type)
            .header(header::CONTENT_SECURITY_POLICY, document.policy + "; frame-ancestors 'none'")
            .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
            .header("cross-origin-resource-policy", "same-origin")
            .header(header::CACHE_CONTROL, "no-store")
            .header(header::ALLOW, "GET, HEAD")
            .body(document.body)
            .expect("the headers are our own")
    }

    fn find(&mut self, request: &Request<Incoming>) -> Result<Document, (StatusCode, String)> {
        let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
        if self.is_private && !host.is_some_and(names_loopback) {
            let why = "on loopback, this answers only to localhost or a loopback address";
            return Err((StatusCode::FORBIDDEN, why.into()));
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "this is read-only".into()));
        }
        (self.site)(request.uri().path())
            .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")))?
            .ok_or((StatusCode::NOT_FOUND, "there is no such page".into()))
    }
}

/// With any port, since a tunnel may have another.
fn names_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    })
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use super::*;

    fn server() -> Server {
        let site = |path: &str| match path {
            "/" => Ok(Some(Document::new("text/plain", "hello".into()))),
            "/large" => Ok(Some(Document::new("text/plain", "x".repeat(32 << 20)))),
            "/broken" => anyhow::bail!("it broke"),
            _ => Ok(None),
        };
        Server::start(([127, 0, 0, 1], 0).into(), site).unwrap()
    }

    fn send(server: &Server, bytes: &str) -> TcpStream {
        let mut stream = TcpStream::connect(server.address).unwrap();
        stream.set_read_timeout(Some(CONNECTION_DEADLINE / 2)).unwrap();
        stream.write_all(bytes.as_bytes()).unwrap();
        stream
    }

    fn ask(server: &Server, request: &str, host: &str) -> String {
        let stream = send(server, &format!("{request} HTTP/1.1\r\nHost: {host}\r\n\r\n"));
        std::io::read_to_string(stream).unwrap()
    }

    #[test]
    fn it_answers_only_reads_that_name_loopback() {
        let server = server();
        for (request, host, status, end) in [
            ("GET /?x", "localhost:9000", "200", "hello"),
            ("GET /", "[::1]:80", "200", "hello"),
            ("HEAD /", "127.0.0.1", "200", "\r\n\r\n"),
            ("GET /", "example.com", "403", "address\n"),
            ("GET /", "localhost.example.com", "403", "address\n"),
            ("GET /", "127.0.0.1.example.com:80", "403", "address\n"),
            ("POST /", "localhost", "405", "read-only\n"),
            ("GET /../job.json", "localhost", "404", "page\n"),
            ("GET /broken", "localhost", "500", "it broke\n"),
        ] {
            let answer = ask(&server, request, host);
            assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{host}: {answer}");
            assert!(answer.contains(FORBID_ALL) && answer.ends_with(end), "{answer}");
        }
    }

    #[test]
    fn clients_that_neither_speak_nor_read_keep_nobody_out() {
        let server = server();
        let mut oldest = send(&server, "");
        let mut idle: Vec<_> = (0..MAX_CONNECTIONS).map(|_| send(&server, "GET / HT")).collect();
        idle.push(send(&server, "GET /large HTTP/1.1\r\nHost: localhost\r\n\r\n"));
        assert!(ask(&server, "GET /", "localhost").ends_with("hello"));
        assert_eq!(oldest.read(&mut [0]).unwrap(), 0, "it is closed to make room");
    }
}
