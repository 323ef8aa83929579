//! Proxies, busy servers and the token.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, channel};
use std::{fs, thread};

use super::{Rig, Server, answer};
use crate::{assert_fails, convert, fixture};

fn take(stream: &mut TcpStream, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

/// A SOCKS5 proxy to loopback's ports, and the port of each connection that it makes.
fn socks_proxy() -> (String, Receiver<u16>) {
    let (listener, (sender, ports)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let url = format!("socks5://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let methods = take(&mut client, 2)[1];
            take(&mut client, methods.into());
            client.write_all(&[5, 0]).unwrap();
            let is_named = take(&mut client, 4)[3] == 3;
            let host_bytes = if is_named { take(&mut client, 1)[0] } else { 4 };
            take(&mut client, host_bytes.into());
            let port = u16::from_be_bytes(take(&mut client, 2).try_into().unwrap());
            let _ = sender.send(port);
            let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                thread::spawn(move || {
                    io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write))
                });
            }
        }
    });
    (url, ports)
}

#[test]
fn every_request_goes_through_a_socks_proxy() {
    let (rig, (proxy, ports)) = (Rig::new(), socks_proxy());
    let weights = rig.fetch("owner/model", &[("all_proxy", &proxy)]).unwrap();
    assert_eq!(weights, convert(&fixture("sharded")).unwrap());
    let requests = rig.hub.take_requests().len() + rig.storage.take_requests().len();
    assert_eq!(ports.try_iter().count(), requests);
    for exempt in ["localhost, 127.0.0.1", "127.0.0.0/8", "*"] {
        rig.fetch("owner/model", &[("all_proxy", &proxy), ("NO_PROXY", exempt)]).unwrap();
        assert_eq!(ports.try_iter().count(), 0, "{exempt}");
    }
}

#[test]
fn the_schemes_own_proxy_comes_first_and_a_broken_one_is_not_bypassed() {
    let (rig, refusing, (socks, ports)) = (Rig::new(), Server::start(), socks_proxy());
    let secure = rig.hub.url.replace("http", "https");
    for (name, endpoint) in [("http_proxy", &rig.hub.url), ("HTTPS_PROXY", &secure)] {
        let variables = [("all_proxy", &*socks), (name, &refusing.url), ("HF_ENDPOINT", endpoint)];
        assert_fails(rig.fetch("owner/model", &variables), &["through the proxy in", name]);
        assert_eq!(refusing.take_requests().len(), 1);
    }
    let unknown = [("ALL_PROXY", "gopher://127.0.0.1:1")];
    assert_fails(rig.fetch("owner/model", &unknown), &["ALL_PROXY is not a proxy's URL"]);
    assert!(rig.hub.take_requests().is_empty() && ports.try_recv().is_err());
}

#[test]
fn a_busy_server_is_asked_again_but_not_for_ever() {
    let rig = Rig::new();
    let interrupt = |server: &Server, status, header: &str, times| {
        let busy = answer(status, &format!("{header}\r\n"), b"");
        server.site.lock().unwrap().interruptions = vec![busy; times];
    };
    for (header, requests) in [("retry-after: 0", 5), ("retry-after: 86400", 1)] {
        interrupt(&rig.hub, "429 Too Many", header, 99);
        assert_fails(rig.fetch("owner/model", &[]), &["429", "Try again later"]);
        assert_eq!(rig.hub.take_requests().len(), requests);
    }
    interrupt(&rig.hub, "429 Too Many", "ratelimit: \"resolvers\";r=0;t=0", 3);
    interrupt(&rig.storage, "503 Busy", "retry-after: 0", 1);
    assert_eq!(rig.fetch("owner/model", &[]).unwrap(), convert(&fixture("sharded")).unwrap());
}

#[test]
fn no_token_is_sent_when_that_is_turned_off() {
    let (rig, off) = (Rig::new(), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"));
    fs::write(rig.home.path().join("token"), "word\n").unwrap();
    for (variables, is_sent) in
        [(&[][..], true), (&[off], false), (&[off, ("HF_TOKEN", "word")], false)]
    {
        rig.fetch("owner/model", variables).unwrap();
        assert!(rig.hub.take_requests().iter().all(|it| it.contains("Bearer word") == is_sent));
    }
    assert_fails(rig.fetch("owner/other", &[off]), &["HF_HUB_DISABLE_IMPLICIT_TOKEN unset"]);
}
