//! A stand-in for a worker, around its real decisions for orphans, and for the network between it
//! and the coordinator.

use std::collections::BTreeMap;
use std::time::Duration;

use coord_coordinator::machine::{Event, MemberId};
use coord_job::{Command, Report, StatePart};
use coord_worker::orphans::{WindDown, oldest_kept};

use crate::coordinator::ToHost;
use crate::faults::Fault;
use crate::rank::{Health, Rank};
use crate::state::{State, Stored};
use crate::world::{Happening, SUPERVISION, World};

#[derive(Clone, Copy, PartialEq)]
enum Power {
    On,
    Stopping { deadline: Duration },
    Refusing,
    Silent,
}

pub struct Host {
    pub ranks: Vec<Option<Rank>>,
    pub checkpoints: Stored,
    pub backups: Stored,
    /// With the generation that it was sent for.
    pub incoming: Option<(u64, State)>,
    pub cuts_from_peers: u32,
    pub cuts_from_coordinator: u32,
    pub is_congested: bool,
    pub is_full: bool,
    power: Power,
    /// If not, its orphans stop only because of their own leases.
    winds_down: bool,
    wind_down: Option<WindDown>,
    /// Unacknowledged steps and evaluations, and their generations.
    kept: BTreeMap<(u64, bool), (u64, Report)>,
    link: Option<u64>,
    /// The connection that has lost a message, and so brings no more.
    broken_link: Option<u64>,
    last_heard: Duration,
    /// When the last message in each direction arrives, which keeps them in order.
    last_arrivals: [Duration; 2],
}

impl Host {
    pub fn new(slots: usize, winds_down: bool) -> Self {
        Self {
            ranks: (0..slots).map(|_| None).collect(),
            checkpoints: Stored::default(),
            backups: Stored::default(),
            wind_down: None,
            incoming: None,
            cuts_from_peers: 0,
            cuts_from_coordinator: 0,
            is_congested: false,
            is_full: false,
            power: Power::On,
            winds_down,
            kept: BTreeMap::new(),
            link: None,
            broken_link: None,
            last_heard: Duration::ZERO,
            last_arrivals: [Duration::ZERO; 2],
        }
    }

    pub fn restart(&mut self) {
        if matches!(self.power, Power::Refusing | Power::Silent) {
            self.power = Power::On;
        }
    }

    pub fn is_reachable(&self) -> bool {
        self.cuts_from_coordinator == 0 && self.power != Power::Silent
    }

    pub fn is_refusing(&self) -> bool {
        self.is_reachable() && self.power == Power::Refusing
    }

    pub fn admits(&self) -> bool {
        self.is_reachable() && self.power == Power::On
    }

    pub fn is_winding_down(&self) -> bool {
        self.wind_down.is_some()
    }

    pub fn carries(&self, link: u64) -> bool {
        self.broken_link != Some(link)
    }

    /// Only once what it had sent has arrived.
    pub fn has_closed(&self, link: u64, now: Duration) -> bool {
        self.link != Some(link) && now > self.last_arrivals[1]
    }
}

impl World {
    fn delay(&mut self, host: usize, direction: usize) -> Duration {
        let delay = self.dice.up_to(if self.hosts[host].is_congested { 3000 } else { 10 });
        let arrival = &mut self.hosts[host].last_arrivals[direction];
        *arrival = (self.now + delay).max(*arrival);
        *arrival - self.now
    }

    pub fn delay_to_host(&mut self, host: usize) -> Duration {
        self.delay(host, 0)
    }

    fn send(&mut self, host: usize, events: Vec<Event>) {
        if let Some(link) = self.hosts[host].link {
            let delay = self.delay(host, 1);
            self.after(delay, Happening::ToCoordinator { host, link, events });
        }
    }

    fn ids_on(&self, host: usize) -> Vec<MemberId> {
        let slots = self.hosts[host].ranks.iter().zip(0..).filter(|(rank, _)| rank.is_some());
        slots.map(|(_, slot)| MemberId { host: host as u32, slot }).collect()
    }

    fn command_all(&mut self, host: usize, command: &Command) {
        self.ids_on(host).into_iter().for_each(|id| self.command(id, command.clone()));
    }

    pub fn attach(&mut self, index: usize) -> u64 {
        self.detach(index);
        let link = self.next_serial();
        let running = self.ids_on(index);
        let host = &mut self.hosts[index];
        host.link = Some(link);
        host.last_heard = self.now;
        let member = MemberId { host: index as u32, slot: 0 };
        let kept =
            host.kept.values().map(|(_, report)| Event::Report { member, report: report.clone() });
        let up = Event::HostUp {
            host: index as u32,
            name: format!("host {index}"),
            slots: host.ranks.len() as u32,
            running: running.iter().map(|id| id.slot).collect(),
            checkpoints: host.checkpoints.parts(),
        };
        let events = kept
            .chain([Event::Backups { host: index as u32, parts: host.backups.parts() }, up])
            .collect();
        self.send(index, events);
        self.command_all(index, &Command::Renew);
        link
    }

    pub fn detach(&mut self, host: usize) {
        self.hosts[host].link = None;
        for id in self.ids_on(host) {
            let last_saved = self.rank(id).unwrap().last_saved;
            last_saved.into_iter().for_each(|version| self.command(id, Command::Release(version)));
        }
    }

    pub fn cut_from_coordinator(&mut self, host: usize) {
        let host = &mut self.hosts[host];
        host.cuts_from_coordinator += 1;
        host.broken_link = host.link.or(host.broken_link);
    }

    pub fn kill_worker(&mut self, host: usize, refuses: bool) {
        self.hosts[host].link = None;
        self.hosts[host].wind_down = None;
        self.hosts[host].backups = Stored::default();
        self.hosts[host].power = if refuses { Power::Refusing } else { Power::Silent };
        self.ids_on(host).into_iter().for_each(|id| self.end_process(id));
    }

    pub fn stop_worker(&mut self, host: usize) {
        if self.hosts[host].power == Power::On {
            self.hosts[host].power =
                Power::Stopping { deadline: self.now + Duration::from_secs(60) };
            self.send(host, vec![Event::HostLeaving { host: host as u32, reason: String::new() }]);
        }
    }

    pub fn on_request(&mut self, index: usize, link: u64, message: ToHost) {
        let host = &mut self.hosts[index];
        if host.link != Some(link) || !host.carries(link) {
            return;
        }
        host.last_heard = self.now;
        let id = |slot| MemberId { host: index as u32, slot };
        match message {
            ToHost::Start(slot) => self.start_process(id(slot)),
            ToHost::Kill(slot) => self.end_process(id(slot)),
            ToHost::Command(slot, command) => self.command(id(slot), command),
            ToHost::Ping { recorded } => {
                host.kept = host.kept.split_off(&(recorded, true));
                self.command_all(index, &Command::Renew);
            }
            ToHost::AcknowledgeCheckpoint(step) => {
                host.checkpoints.0.retain(|version, _| version.step > step)
            }
            ToHost::End => {
                host.backups = Stored::default();
                host.link = None;
                self.ids_on(index).into_iter().for_each(|id| self.end_process(id));
            }
        }
    }

    pub fn report(&mut self, member: MemberId, report: Report) {
        let host = &mut self.hosts[member.host as usize];
        host.wind_down.iter_mut().for_each(|it| it.on_report(member.slot, &report, self.now));
        let kept = match &report {
            Report::Stepped { generation, metrics, .. } => {
                Some(((metrics.step, false), *generation))
            }
            Report::Evaluated { version, .. } => Some(((version.step, true), version.generation)),
            _ => None,
        };
        if let Some((key, generation)) = kept {
            if host.kept.get(&key).is_some_and(|&(earlier, _)| earlier >= generation) {
                return;
            }
            host.kept.insert(key, (generation, report.clone()));
        }
        self.send(member.host as usize, vec![Event::Report { member, report }]);
    }

    pub fn report_exit(&mut self, member: MemberId) {
        let exited = Event::Exited { member, how: String::new(), last_output: vec![] };
        self.send(member.host as usize, vec![exited]);
    }

    pub fn on_written(&mut self, id: MemberId, process: u64, report: Report, state: State) {
        let Report::Saved { part: part @ StatePart { version, .. }, error, .. } = &report else {
            unreachable!()
        };
        let version = *version;
        let Some(rank) = self.rank(id).filter(|rank| rank.process == process) else { return };
        rank.last_saved = Some(version);
        let host = &mut self.hosts[id.host as usize];
        let is_same = error.is_some() || host.checkpoints.add(part, state);
        let (is_orphan, is_winding_down) = (host.link.is_none(), host.is_winding_down());
        if error.is_some() && !is_winding_down && part.pieces.is_sharded() {
            host.checkpoints.0.remove(&version);
        }
        let oldest = oldest_kept(&host.checkpoints.parts(), is_orphan, is_winding_down);
        host.checkpoints.0.retain(|&version, _| Some(version) >= oldest);
        self.check(is_same, || format!("{state:?} is saved as {version:?}"));
        self.report(id, report);
        if is_orphan {
            self.command(id, Command::Release(version));
        }
    }

    pub fn report_backups(&mut self, host: u32) {
        let parts = self.hosts[host as usize].backups.parts();
        self.send(host as usize, vec![Event::Backups { host, parts }]);
    }

    pub fn host_tick(&mut self, index: usize) {
        let now = self.now;
        let silence = self.now - self.hosts[index].last_heard;
        if self.hosts[index].link.is_some() && silence > SUPERVISION.heartbeat_timeout {
            self.detach(index);
        }
        let mut beats = vec![];
        for member in self.ids_on(index) {
            let rank = self.rank(member).unwrap();
            match rank.health {
                Health::Frozen if now > rank.sick_since + SUPERVISION.heartbeat_timeout => {
                    self.end_process(member)
                }
                Health::Frozen => {}
                _ => beats.push(Event::Report { member, report: rank.beat() }),
            }
        }
        self.send(index, beats);
        let host = &self.hosts[index];
        let is_orphaned = host.link.is_none();
        let is_stopping =
            matches!(host.power, Power::Stopping { deadline } if is_orphaned || now > deadline);
        let has_expired = is_orphaned && host.winds_down && silence > SUPERVISION.orphan_timeout;
        let winds_down = is_stopping || has_expired || host.wind_down.is_some();
        let has_ended = winds_down && self.wind_down(index);
        if has_ended && is_stopping {
            self.kill_worker(index, true);
            let downtime = self.dice.up_to(10_000);
            self.after(downtime, Happening::Heal(index, Fault::KillWorker));
        }
    }

    /// Returns whether the ranks are gone.
    fn wind_down(&mut self, index: usize) -> bool {
        let ids = self.ids_on(index);
        if self.hosts[index].wind_down.is_none() {
            self.detach(index);
            self.hosts[index].wind_down =
                Some(WindDown::begin(ids.iter().map(|id| id.slot), self.now));
            self.command_all(index, &WindDown::HALT);
        }
        let Host { wind_down, ranks, backups, .. } = &mut self.hosts[index];
        let is_alive = |slot: u32| ranks[slot as usize].is_some();
        if let Some(commands) =
            wind_down.as_mut().unwrap().advance(is_alive, &backups.parts(), self.now)
        {
            for (slot, command) in commands {
                self.command(MemberId { host: index as u32, slot }, command);
            }
            return false;
        }
        (*wind_down, *backups) = Default::default();
        ids.into_iter().for_each(|id| self.end_process(id));
        true
    }
}
