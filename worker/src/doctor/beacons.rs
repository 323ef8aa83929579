//! Free TCP ports, as ranks use, that say whose they are: an address may lead to another host.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use coord_proto::wire::{Beacon, Beacons, ReachOutcome};
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

/// For a coordinator that stops without hanging up. It is above its longest patience.
const LIFETIME: Duration = Duration::from_secs(600);

/// Keeps a beacon on each address until the coordinator drops its end of `reply`.
pub async fn serve(addresses: Vec<String>, reply: mpsc::Sender<tonic::Result<Beacons>>) {
    let token = uuid::Uuid::new_v4().into_bytes();
    let open =
        async |address: &String| TcpListener::bind((address.parse::<IpAddr>().ok()?, 0)).await.ok();
    let listeners = join_all(addresses.iter().map(open)).await;
    let beacon = |listener: &Option<TcpListener>| {
        let address = listener.as_ref().and_then(|listener| listener.local_addr().ok());
        Beacon {
            address: address.map(|it| it.to_string()).unwrap_or_default(),
            token: token.into(),
        }
    };
    let _ = reply.send(Ok(Beacons { beacons: listeners.iter().map(beacon).collect() })).await;
    let answer = async |listener: &TcpListener| {
        while let Ok((mut caller, _)) = listener.accept().await {
            let _ = caller.write_all(&token).await;
        }
    };
    tokio::select! {
        _ = tokio::time::timeout(LIFETIME, join_all(listeners.iter().flatten().map(answer))) => {}
        () = reply.closed() => {}
    }
}

pub async fn reach(beacons: Vec<Beacon>, patience: Duration) -> Vec<ReachOutcome> {
    let outcome = async |beacon: &Beacon| {
        let result = tokio::time::timeout(patience, dial(beacon)).await;
        let result = result.unwrap_or_else(|_| Err(anyhow!("no answer within {patience:?}")));
        result.unwrap_or_else(|error| ReachOutcome {
            error: Some(error.to_string()),
            ..Default::default()
        })
    };
    join_all(beacons.iter().map(outcome)).await
}

/// Nothing is sent.
async fn dial(beacon: &Beacon) -> Result<ReachOutcome> {
    let started = Instant::now();
    let mut socket = TcpStream::connect(beacon.address.parse::<SocketAddr>()?).await?;
    let round_trip_seconds = started.elapsed().as_secs_f64();
    let mut token = vec![0; beacon.token.len()];
    let is_right = socket.read_exact(&mut token).await.is_ok() && token == beacon.token;
    ensure!(is_right, "something else answers there");
    Ok(ReachOutcome {
        error: None,
        source: socket.local_addr()?.ip().to_string(),
        round_trip_seconds,
    })
}

#[tokio::test]
async fn a_beacon_is_known_by_its_token_and_closes_with_its_stream() {
    let (reply, mut replies) = mpsc::channel(1);
    let serving = tokio::spawn(serve(vec!["127.0.0.1".into(), "no address".into()], reply));
    let beacons = replies.recv().await.unwrap().unwrap().beacons;
    assert_eq!(beacons[1].address, "");
    let impostor = Beacon { token: vec![0; 16], ..beacons[0].clone() };
    let outcomes = reach(vec![beacons[0].clone(), impostor], Duration::from_secs(240)).await;
    assert_eq!((&outcomes[0].error, &*outcomes[0].source), (&None, "127.0.0.1"));
    assert_eq!(outcomes[1].error.as_deref(), Some("something else answers there"));
    drop(replies);
    serving.await.unwrap();
}
