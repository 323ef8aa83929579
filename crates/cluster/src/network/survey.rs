//! Has the workers dial each other, and gives each the address at which most of them reach it.
//!
//! The first round tries each host's most wanted address. A host that not all its callers were seen
//! to reach has a second, with all of its addresses, and one that nobody reached may have a third.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use coord_doctor::HostReport;
use coord_doctor::network::{Map, Path, Route};
use coord_proto::wire::{Beacon, BeaconRequest, Beacons, ReachOutcome, ReachRequest};
use futures_util::future::join_all;
use tokio::time::timeout;
use tonic::Streaming;

use super::peer::{Peer, milliseconds};

/// With more, a worker could run out of sockets.
const MOST_CANDIDATES: usize = 8;

#[derive(Clone, Copy)]
pub struct Survey {
    /// How many hosts dial each host: those before it in the ring.
    pub witnesses: usize,
    /// Whether workers that share a machine's interfaces dial each other.
    pub within_machines: bool,
    /// For one attempt.
    pub patience: Duration,
    /// For one more at a host that nobody has reached, which may only have been busy.
    pub last_patience: Option<Duration>,
    /// For a worker to answer us, beyond the time of its attempts.
    pub answer_time: Duration,
}

/// For each host that was dialled and each of its addresses in turn: who dialled, and the outcome.
type Trials = BTreeMap<usize, Vec<Trial>>;

struct Trial {
    address: IpAddr,
    paths: Vec<(usize, Path)>,
}

impl Trial {
    fn successes(&self) -> usize {
        self.paths.iter().filter(|(_, path)| path.error.is_none()).count()
    }
}

/// The first that most callers reached. Where none was reached, the listed address is the best guess.
fn best(trials: Vec<Trial>, listed: IpAddr) -> Option<Trial> {
    // Of equals the last is taken, hence the reversal.
    trials.into_iter().rev().max_by_key(|trial| match trial.successes() {
        0 => (0, trial.address == listed, trial.paths.len()),
        successes => (successes, false, 0),
    })
}

impl Survey {
    /// Gives a route to each peer that has none. Returns a report for each peer.
    pub async fn run(self, peers: &mut [Peer]) -> Vec<HostReport> {
        let map = Map::new(peers.iter().map(|peer| &peer.network).collect());
        let callers = self.callers(peers, &map);
        let rounds = Round { survey: self, peers, callers: &callers, map };
        let candidates: Vec<_> = peers.iter().map(|peer| rounds.candidates(peer)).collect();
        let mut trials = rounds.all(&candidates).await;

        let (mut paths, mut unheard) = (vec![vec![]; peers.len()], vec![vec![]; peers.len()]);
        for (host, candidates) in candidates.iter().enumerate() {
            let network = &peers[host].network;
            let best = best(trials.remove(&host).unwrap_or_default(), network.worker_address);
            let route = match &best {
                Some(trial) if trial.successes() == 0 => {
                    Route { address: trial.address, interface: None }
                }
                Some(trial) => network.route_at(trial.address),
                None => network.route_at(candidates[0]),
            };
            peers[host].route.get_or_insert(route);
            let tried = best.map(|trial| trial.paths).unwrap_or_default();
            let is_unheard = |caller: &&usize| tried.iter().all(|(from, _)| from != *caller);
            let silent = callers.get(&host).into_iter().flatten().filter(is_unheard);
            unheard[host] = silent.map(|&caller| peers[caller].name.clone()).collect();
            tried.into_iter().for_each(|(from, path)| paths[from].push(path));
        }
        let report = |(peer, (paths, unheard_callers)): (&Peer, _)| HostReport {
            paths,
            unheard_callers,
            ..peer.report()
        };
        peers.iter().zip(paths.into_iter().zip(unheard)).map(report).collect()
    }

    /// A host without a route is dialled by its witnesses, and dials those of them that have one.
    fn callers(self, peers: &[Peer], map: &Map<'_>) -> BTreeMap<usize, Vec<usize>> {
        let mut callers = BTreeMap::<_, Vec<_>>::new();
        let count = peers.len();
        if map.is_one_stack() && !self.within_machines {
            return callers;
        }
        for (host, peer) in peers.iter().enumerate().filter(|(_, peer)| peer.route.is_none()) {
            let before = (1..count).map(|steps| (host + count - steps) % count);
            let is_apart = |&other: &usize| {
                self.within_machines || peers[other].network.stack != peer.network.stack
            };
            for witness in before.filter(is_apart).take(self.witnesses) {
                callers.entry(host).or_default().push(witness);
                if peers[witness].route.is_some() {
                    callers.entry(witness).or_default().push(host);
                }
            }
        }
        callers
    }
}

struct Round<'a> {
    survey: Survey,
    peers: &'a [Peer],
    map: Map<'a>,
    callers: &'a BTreeMap<usize, Vec<usize>>,
}

/// One beacon for one host to dial, and where the outcome belongs.
struct Probe {
    host: usize,
    trial: usize,
    beacon: Beacon,
}

impl Round<'_> {
    /// Never empty.
    fn candidates(&self, peer: &Peer) -> Vec<IpAddr> {
        let found = if peer.route.is_none() { self.map.candidates(&peer.network) } else { vec![] };
        if found.is_empty() {
            vec![peer.address()]
        } else {
            let (first, rest) = found.split_at(found.len().min(MOST_CANDIDATES));
            let listed = rest.iter().filter(|&&address| address == peer.network.worker_address);
            first.iter().chain(listed).copied().collect()
        }
    }

    /// The trials of every round, the latest round's first.
    async fn all(mut self, candidates: &[Vec<IpAddr>]) -> Trials {
        let firsts = self.callers.keys().map(|&host| (host, &candidates[host][..1]));
        let mut trials = self.run(firsts.collect()).await;
        let callers = self.callers;
        self.repeat(&mut trials, candidates, |host| callers[&host].len()).await;
        if let Some(patience) = self.survey.last_patience {
            self.survey.patience = patience;
            self.repeat(&mut trials, candidates, |_| 1).await;
        }
        trials
    }

    /// Tries every address of the hosts at which none was reached by `enough` callers.
    async fn repeat(
        &self,
        trials: &mut Trials,
        candidates: &[Vec<IpAddr>],
        enough: impl Fn(usize) -> usize,
    ) {
        let in_doubt = trials
            .iter()
            .filter(|&(&host, trials)| trials.iter().all(|it| it.successes() < enough(host)));
        let again = in_doubt.map(|(&host, _)| (host, &candidates[host][..])).collect();
        for (host, latest) in self.run(again).await {
            trials.entry(host).or_default().splice(..0, latest);
        }
    }

    /// A worker that fails to answer us says nothing about the network, and so leaves no path.
    async fn run(&self, addresses: Vec<(usize, &[IpAddr])>) -> Trials {
        // The beacons last for as long as their streams are held.
        let opened = join_all(addresses.iter().map(|&(host, list)| self.open(host, list))).await;
        let mut trials = Trials::new();
        let mut probes = BTreeMap::<_, Vec<_>>::new();
        for (&(host, list), opened) in addresses.iter().zip(&opened) {
            let mut of_host: Vec<_> =
                list.iter().map(|&address| Trial { address, paths: vec![] }).collect();
            let beacons = opened.iter().flat_map(|(beacons, _)| beacons);
            for (index, (trial, beacon)) in of_host.iter_mut().zip(beacons).enumerate() {
                for &from in &self.callers[&host] {
                    match self.objection(from, host, trial.address, beacon) {
                        Some(error) => {
                            let outcome =
                                ReachOutcome { error: Some(error.into()), ..Default::default() };
                            trial.paths.push((from, self.path(from, host, trial.address, outcome)));
                        }
                        None => probes.entry(from).or_default().push(Probe {
                            host,
                            trial: index,
                            beacon: beacon.clone(),
                        }),
                    }
                }
            }
            trials.insert(host, of_host);
        }
        let outcomes =
            join_all(probes.iter().map(|(&from, probes)| self.reach(from, probes))).await;
        for ((from, probes), outcomes) in probes.into_iter().zip(outcomes) {
            for (Probe { host, trial, .. }, outcome) in probes.into_iter().zip(outcomes) {
                let trial = &mut trials.get_mut(&host).expect("it has probes")[trial];
                trial.paths.push((from, self.path(from, host, trial.address, outcome)));
            }
        }
        trials
    }

    fn objection(
        &self,
        from: usize,
        to: usize,
        address: IpAddr,
        beacon: &Beacon,
    ) -> Option<&'static str> {
        if beacon.address.is_empty() {
            return Some("it cannot listen there");
        }
        let may_dial =
            self.map.may_dial(&self.peers[from].network, &self.peers[to].network, address);
        (!may_dial).then_some("that address would not lead to it")
    }

    fn path(&self, from: usize, to: usize, address: IpAddr, outcome: ReachOutcome) -> Path {
        let source = outcome.source.parse().ok();
        Path {
            to: self.peers[to].name.clone(),
            address,
            interface: source.and_then(|source| self.peers[from].network.interface_of(source)),
            round_trip_seconds: source.map(|_| outcome.round_trip_seconds),
            error: outcome.error,
        }
    }

    async fn open(
        &self,
        host: usize,
        addresses: &[IpAddr],
    ) -> Option<(Vec<Beacon>, Streaming<Beacons>)> {
        let request =
            BeaconRequest { addresses: addresses.iter().map(ToString::to_string).collect() };
        let opening = async {
            let mut stream =
                self.peers[host].client.clone().open_beacons(request).await.ok()?.into_inner();
            Some((stream.message().await.ok()??.beacons, stream))
        };
        timeout(self.survey.patience + self.survey.answer_time, opening).await.ok()?
    }

    async fn reach(&self, from: usize, probes: &[Probe]) -> Vec<ReachOutcome> {
        let beacons = probes.iter().map(|probe| probe.beacon.clone()).collect();
        let request =
            ReachRequest { beacons, patience_milliseconds: milliseconds(self.survey.patience) };
        let wait = self.survey.patience + self.survey.answer_time;
        let reply = timeout(wait, self.peers[from].client.clone().reach(request)).await;
        reply.ok().and_then(Result::ok).map(|reply| reply.into_inner().outcomes).unwrap_or_default()
    }
}

#[test]
fn the_choice_rests_on_what_was_seen_and_else_on_the_listed_address() {
    let address = |last: u8| IpAddr::from([10, 0, 0, last]);
    let trial = |&(last, outcomes): &(u8, &[bool])| {
        let path = |&works: &bool| Path {
            to: String::new(),
            address: address(last),
            interface: None,
            round_trip_seconds: None,
            error: (!works).then(String::new),
        };
        Trial { address: address(last), paths: outcomes.iter().map(path).enumerate().collect() }
    };
    let chosen = |trials: &[(u8, &[bool])]| {
        let best = best(trials.iter().map(trial).collect(), address(2)).unwrap();
        (best.address, best.paths.len())
    };
    assert_eq!(chosen(&[(1, &[true]), (2, &[true])]), (address(1), 1));
    assert_eq!(chosen(&[(1, &[]), (2, &[]), (1, &[true, false])]), (address(1), 2));
    assert_eq!(chosen(&[(1, &[]), (2, &[]), (1, &[false])]), (address(2), 0));
    assert_eq!(chosen(&[(2, &[]), (1, &[]), (2, &[false])]), (address(2), 1));
}
