//! The coordinator's machine, with a stand-in for its driver and the job's folder.

use std::time::Duration;

use coord_coordinator::machine::{
    Action, Event, Machine, MemberId, Membership, Outcome, Past, Rules, Unsaved, WaitReason,
};
use coord_job::{Command, Origin, PieceSet, SaveReason, Sharding, StateVersion};
use coord_proto::wire::ToRank;

use crate::faults::Fault;
use crate::state::State;
use crate::world::{CHECKPOINT_INTERVAL, EVALUATION_INTERVAL, Happening, SUPERVISION, World};

pub struct Coordinator {
    machine: Machine,
    launch: u64,
    started: Duration,
    /// For each host: the connection, and when it last brought anything.
    links: Vec<Option<(u64, Duration)>>,
}

#[derive(Default)]
pub struct Disk {
    pub membership: Membership,
    may_be_live: bool,
    pub recorded: u64,
    evaluated: u64,
    /// The newest checkpoint.
    pub saved: Option<State>,
    pub is_full: bool,
}

pub enum ToHost {
    Start(u32),
    Kill(u32),
    Command(u32, Command),
    Ping { recorded: u64 },
    AcknowledgeCheckpoint(u64),
    End,
}

impl World {
    pub fn launch(&mut self) {
        if self.coordinator.is_some() {
            return;
        }
        let shape = self.shape;
        let disk = &self.disk;
        let piece_bytes = shape.piece_bytes();
        let capacity = piece_bytes.iter().sum::<u64>() * shape.capacity / 100;
        let rules = Rules {
            sharding: (shape.copies > 0).then_some(Sharding {
                piece_bytes,
                capacity,
                copies: shape.copies,
            }),
            last_step: Some(shape.last_step),
            checkpoint_interval: CHECKPOINT_INTERVAL,
            evaluates: shape.evaluates,
            evaluation_interval: shape.evaluates.then_some(EVALUATION_INTERVAL),
            min_ranks: shape.min_ranks,
            max_ranks: shape.max_ranks,
            supervision: SUPERVISION,
            secret: [0; 32],
        };
        let past = Past {
            membership: disk.membership.clone(),
            may_be_live: disk.may_be_live,
            recorded_step: disk.recorded,
            evaluated_step: disk.evaluated,
            unevaluated_start: (shape.evaluates && disk.recorded == 0).then_some(0),
            saved_step: disk.saved.map(|it| it.step),
            first_origin: Ok(Origin::Seed),
        };
        let machine = Machine::new(rules, past, shape.hosts as u32);
        let (launch, links) = (self.next_serial(), vec![None; shape.hosts]);
        self.coordinator = Some(Coordinator { machine, launch, started: self.now, links });
        self.coordinator_tick();
    }

    pub fn kill_coordinator(&mut self) {
        self.coordinator = None;
        for host in 0..self.hosts.len() {
            if self.hosts[host].is_reachable() {
                self.detach(host);
            }
        }
    }

    pub fn coordinator_tick(&mut self) {
        for host in 0..self.hosts.len() {
            let Some(coordinator) = &mut self.coordinator else { return };
            let down = |ranks_ended| Event::HostDown {
                host: host as u32,
                reason: String::new(),
                ranks_ended,
            };
            match coordinator.links[host] {
                Some((link, heard)) => {
                    let is_reset = self.hosts[host].is_reachable()
                        && self.hosts[host].has_closed(link, self.now);
                    if is_reset || self.now > heard + SUPERVISION.heartbeat_timeout {
                        coordinator.links[host] = None;
                        self.handle(down(false));
                    } else {
                        self.request(host, ToHost::Ping { recorded: self.disk.recorded });
                    }
                }
                // A worker keeps a caller waiting until its orphans have saved.
                None if self.hosts[host].is_winding_down() && self.hosts[host].admits() => {}
                None if self.hosts[host].admits() => {
                    let link = self.attach(host);
                    self.coordinator.as_mut().unwrap().links[host] = Some((link, self.now));
                }
                None => self.handle(down(self.hosts[host].is_refusing())),
            }
        }
        self.poll();
    }

    pub fn on_events(&mut self, host: usize, link: u64, events: Vec<Event>) {
        let Some(coordinator) = &mut self.coordinator else { return };
        if let Some((current, heard)) = &mut coordinator.links[host]
            && *current == link
            && self.hosts[host].carries(link)
        {
            *heard = self.now;
            events.into_iter().for_each(|event| self.handle(event));
            self.poll();
        }
    }

    pub fn tell_coordinator(&mut self, event: Event) {
        self.handle(event);
        self.poll();
    }

    fn handle(&mut self, event: Event) {
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.machine.handle(event, self.now - coordinator.started);
        }
    }

    fn poll(&mut self) {
        let Some(coordinator) = &mut self.coordinator else { return };
        for action in coordinator.machine.poll(self.now - coordinator.started) {
            self.trace(|| format!("{action:?}"));
            self.perform(action);
        }
    }

    fn request(&mut self, host: usize, message: ToHost) {
        if let Some((link, _)) = self.coordinator.as_ref().and_then(|it| it.links[host]) {
            let delay = self.delay_to_host(host);
            self.after(delay, Happening::ToHost { host, link, message });
        }
    }

    fn transfer(&mut self, hosts: Vec<u32>, event: Event) {
        let launch = self.coordinator.as_ref().unwrap().launch;
        let delay = self.dice.up_to(1500);
        self.after(delay, Happening::Transferred { launch, hosts, event });
    }

    pub fn on_transferred(&mut self, launch: u64, hosts: &[u32], mut event: Event) {
        let Some(coordinator) = self.coordinator.as_ref().filter(|it| it.launch == launch) else {
            return;
        };
        let is_linked = |&host: &usize| {
            coordinator.links[host].is_some_and(|(link, _)| self.hosts[host].carries(link))
        };
        if let Event::Collected { version, result } = &mut event {
            let part = |&host: &u32| {
                let host = Some(host as usize).filter(is_linked)?;
                self.hosts[host].checkpoints.0.get(version).cloned()
            };
            match hosts.iter().map(part).collect::<Option<Vec<_>>>().filter(|_| !self.disk.is_full)
            {
                Some(parts) if PieceSet::union(parts.iter().map(|it| &it.1)).unwrap().is_all() => {
                    self.publish(*version, &parts)
                }
                _ => {
                    *result =
                        Err(Unsaved { error: String::new(), is_folders_fault: self.disk.is_full })
                }
            }
        }
        self.tell_coordinator(event);
    }

    fn publish(&mut self, version: StateVersion, parts: &[(State, PieceSet)]) {
        self.check(Some(version.step) > self.disk.saved.map(|it| it.step), || {
            format!("{version:?} is old")
        });
        self.check(parts.iter().all(|it| it.0 == parts[0].0), || format!("{parts:?} are mixed"));
        self.disk.saved = Some(parts[0].0);
    }

    fn perform(&mut self, action: Action) {
        let recorded = self.disk.recorded;
        match action {
            Action::Note(membership) => {
                let ranks = membership.ranks.len();
                let least = if recorded >= self.shape.last_step { 1 } else { self.shape.min_ranks };
                self.check((least..=self.shape.max_ranks).contains(&ranks), || {
                    format!("{ranks} ranks")
                });
                self.bytes_sent += 8 * ranks;
                self.disk.membership = membership;
                self.disk.may_be_live = true;
            }
            Action::Start(MemberId { host, slot }) => {
                self.request(host as usize, ToHost::Start(slot))
            }
            Action::Kill(MemberId { host, slot }) => {
                self.hosts_of_killed_ranks.insert(host);
                self.request(host as usize, ToHost::Kill(slot))
            }
            Action::Send(MemberId { host, slot }, command) => {
                self.bytes_sent += coord_proto::frame(&ToRank::from(command.clone())).len();
                self.request(host as usize, ToHost::Command(slot, command));
            }
            Action::SendState { host, mut others, generation, checkpoint } => {
                self.check(checkpoint == self.disk.saved.map(|it| it.step), || {
                    "an old checkpoint is sent".into()
                });
                others.retain(|_| self.dice.one_in(2));
                let hosts = [others, vec![host]].concat();
                for &host in &hosts {
                    self.hosts[host as usize].incoming = self.disk.saved.map(|it| (generation, it));
                }
                self.transfer(vec![host], Event::StateSent { generation, result: Ok(hosts) });
            }
            Action::Begin { step, rewound } => {
                self.check(step <= recorded, || format!("steps {recorded} to {step} are missing"));
                let must_keep = self.shape.spares_some() && !self.spared_rank_lost_its_state;
                let kept = self.backed_up.unwrap_or(recorded.saturating_sub(1)).min(recorded);
                self.check(!must_keep || step >= kept, || {
                    format!("back from {recorded} to {step}")
                });
                if rewound {
                    (self.disk.recorded, self.disk.evaluated) =
                        (step, self.disk.evaluated.min(step));
                }
            }
            Action::RecordStep(metrics, _) => {
                self.check(metrics.step == recorded + 1, || {
                    format!("{} follows {recorded}", metrics.step)
                });
                self.disk.recorded += 1;
            }
            Action::RecordEvaluation { step, .. } => self.disk.evaluated = step,
            Action::Collect { hosts, version, reason, .. } => {
                self.seen.orphans_parts_collected +=
                    usize::from(reason == SaveReason::Orphaned && hosts.len() > 1);
                self.transfer(hosts, Event::Collected { version, result: Ok(()) })
            }
            Action::AcknowledgeCheckpoint(step) => {
                (0..self.hosts.len())
                    .for_each(|host| self.request(host, ToHost::AcknowledgeCheckpoint(step)));
            }
            Action::Dismiss(host) => self.request(host as usize, ToHost::End),
            Action::End(outcome) => self.end(&outcome),
            Action::Wait(WaitReason::TooLittleMemory { .. }) => self.seen.waits_for_memory += 1,
            Action::Wait(_) | Action::RecordWork(_) | Action::RecordEvent(_) => {}
        }
    }

    /// Whatever else a launch ends with, the user runs the same command again.
    fn end(&mut self, outcome: &Outcome) {
        let last = self.shape.last_step;
        let disk = &self.disk;
        match outcome {
            Outcome::Finished => {
                let is_whole = disk.recorded == last && disk.saved.map(|it| it.step) == Some(last);
                self.check(is_whole, || {
                    format!("finished at {}, saved {:?}", disk.recorded, disk.saved)
                });
                self.check(!self.shape.evaluates || disk.evaluated == last, || {
                    "not evaluated".into()
                });
                self.is_finished = true;
            }
            Outcome::Stopped => {}
            Outcome::Failed(why) => {
                let explained = [
                    "no majority",
                    "could not be saved",
                    "no rank is left",
                    "cannot work together",
                ];
                self.check(explained.iter().any(|phrase| why.contains(phrase)), || why.clone());
                let has_a_spare_copy =
                    self.shape.spares_some() && self.shape.copies == 2 && self.backed_up.is_none();
                let is_excused = self.has_lacked_space || self.spared_rank_lost_its_state;
                self.check(
                    !has_a_spare_copy || is_excused || !why.contains("could not be saved:"),
                    || why.clone(),
                );
            }
            Outcome::Refused(_) | Outcome::Diverged { .. } | Outcome::NotFinite { .. } => {
                self.check(false, || format!("{outcome:?}"))
            }
        }
        // Only a job that has failed may have unsaved steps.
        self.spared_rank_lost_its_state |= *outcome != Outcome::Stopped;
        let links = self.coordinator.take().unwrap().links;
        for (host, link) in links.into_iter().enumerate() {
            link.into_iter().for_each(|(link, _)| self.on_request(host, link, ToHost::End));
        }
        self.kill_coordinator();
        self.after(Duration::from_secs(1), Happening::Heal(0, Fault::KillCoordinator));
    }
}
