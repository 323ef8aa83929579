//! A read-only HTTP server. It has a thread of its own and a fixed share of descriptors and time, so
//! that no client can hold up the program that it describes.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use hyper::body::Incoming;
use hyper::http::uri::Authority;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

/// One more closes the oldest, so clients that say nothing cannot keep others out.
const MAX_CONNECTIONS: usize = 32;
const CONNECTION_DEADLINE: Duration = Duration::from_secs(120);
const MAX_REQUEST_BYTES: usize = 32 << 10;
/// After each connection the server rests this long, and as long again as its answers took, up to
/// the second limit.
const SHORTEST_REST: Duration = Duration::from_millis(5);
const LONGEST_REST: Duration = Duration::from_millis(500);
/// A request with `?wait=SECONDS` is answered after that time, or when the server closes.
const LONGEST_WAIT_SECONDS: u64 = 10;
/// A client that polls so may be between two requests for this long.
const LINGER: Duration = Duration::from_secs(1);
/// Dropping the server never takes longer.
const CLOSING_DEADLINE: Duration = Duration::from_secs(3);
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

/// It serves until it is dropped, and then gives the clients that poll it a last answer.
pub struct Server {
    address: SocketAddr,
    closing: watch::Sender<bool>,
    /// Disconnects when the thread ends.
    closed: Mutex<mpsc::Receiver<()>>,
}

impl Server {
    pub fn start(
        listen: SocketAddr,
        site: impl FnMut(&str) -> Result<Option<Document>> + Send + 'static,
    ) -> Result<Self> {
        let listener = std::net::TcpListener::bind(listen)?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let (closing, mut is_closing) = watch::channel(false);
        let (alive, closed) = mpsc::channel();
        let handler = Arc::new(Mutex::new(Handler {
            site: Box::new(site),
            is_private: address.ip().to_canonical().is_loopback(),
            busy: Duration::ZERO,
            is_closing: is_closing.clone(),
            polled_until: Instant::now(),
        }));
        let serve = move || -> Result<()> {
            let _alive = alive;
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                tokio::spawn(accept(TcpListener::from_std(listener)?, handler.clone()));
                let _ = is_closing.changed().await;
                if Instant::now() < handler.lock().unwrap().polled_until {
                    tokio::time::sleep(LINGER).await;
                }
                Ok(())
            })
        };
        std::thread::Builder::new().name("http".into()).spawn(move || {
            serve().inspect_err(|error| tracing::warn!("cannot serve on {address}: {error:#}"))
        })?;
        Ok(Self { address, closing, closed: closed.into() })
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }

    /// It ends in a slash.
    pub fn url(&self) -> String {
        format!("http://{}/", self.address)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.closing.send_replace(true);
        let _ = self.closed.lock().unwrap().recv_timeout(CLOSING_DEADLINE);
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
        let handler = handler.clone();
        async move {
            let hold = handler.lock().unwrap().hold(&request);
            hold.await;
            Ok::<_, Infallible>(handler.lock().unwrap().answer(&request))
        }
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
    is_closing: watch::Receiver<bool>,
    polled_until: Instant,
}

impl Handler {
    /// Completes when the request is to be answered.
    fn hold(&mut self, request: &Request<Incoming>) -> impl Future<Output = ()> + use<> {
        let seconds = request.uri().query().and_then(|it| it.strip_prefix("wait=")?.parse().ok());
        let wait = seconds.map(|it: u64| Duration::from_secs(it.min(LONGEST_WAIT_SECONDS)));
        if let Some(wait) = wait {
            self.polled_until = self.polled_until.max(Instant::now() + wait + CLOSING_DEADLINE);
        }
        let mut is_closing = self.is_closing.clone();
        async move {
            if let Some(wait) = wait {
                let _ = tokio::time::timeout(wait, is_closing.wait_for(|&it| it)).await;
            }
        }
    }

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
    fn a_request_that_waits_is_answered_before_the_server_is_gone() {
        let server = server();
        let waiting = send(&server, "GET /?wait=10 HTTP/1.1\r\nHost: localhost\r\n\r\n");
        assert!(ask(&server, "GET /?wait=0", "localhost").ends_with("hello"));
        waiting.set_nonblocking(true).unwrap();
        assert!(waiting.peek(&mut [0]).is_err(), "it is held while a later one is answered");
        drop(server);
        assert!(std::io::read_to_string(waiting).unwrap().ends_with("hello"));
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
