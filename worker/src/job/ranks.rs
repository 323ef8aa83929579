//! A job's rank processes on this host, and what the worker must know of each.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use anyhow::{Result, ensure};
use coord_job::{ADAPTERS_VARIABLE, Command, NCCL_VARIABLE, StateVersion, draft_folder};
use coord_os::process::own_program;
use coord_proto::wire::{self, ToRank};

use crate::RANK_SUBCOMMAND;
use crate::devices::FIXED_ADAPTER_ORDER;
use crate::host::Host;
use crate::nccl_settings::NcclSettings;
use crate::process::{Event, Events, Process};
use crate::store::Store;

const LINES_KEPT: usize = 10;
/// A new process has yet to be loaded and sent its `RankSpec`.
const START_ALLOWANCE: Duration = Duration::from_secs(20);

pub struct Rank {
    pub process: Process,
    /// It counts as frozen if it is silent for the timeout from then.
    pub last_heard: Duration,
    last_output: VecDeque<String>,
    /// Why the worker killed it.
    killed_for: Option<String>,
    pub last_saved: Option<StateVersion>,
    pub is_idle: bool,
}

impl Rank {
    pub fn kill(&mut self, why: String) {
        self.killed_for.get_or_insert(why);
        self.process.kill();
    }

    pub fn note_output(&mut self, line: &str) {
        if self.last_output.len() == LINES_KEPT {
            self.last_output.pop_front();
        }
        self.last_output.push_back(line.into());
    }
}

pub struct Ranks {
    pub by_slot: BTreeMap<u32, Rank>,
    events: Events,
}

impl Ranks {
    pub fn new(events: Events) -> Self {
        Self { by_slot: BTreeMap::new(), events }
    }

    /// Returns the process id.
    pub fn start(
        &mut self,
        start: wire::Start,
        host: &Host,
        cache_bytes: u64,
        now: Duration,
    ) -> Result<u32> {
        let wire::Start { slot, gpus, environment } = start;
        ensure!(!self.by_slot.contains_key(&slot), "slot {slot} has a process already");
        host.check_gpus(&gpus)?;
        let devices = host.devices();
        let mut command = own_program();
        command.arg(RANK_SUBCOMMAND).arg(cache_bytes.to_string());
        let variable =
            if devices.are_adapters() { ADAPTERS_VARIABLE } else { "CUDA_VISIBLE_DEVICES" };
        command.env(variable, gpus.join(",")).envs([FIXED_ADAPTER_ORDER]);
        if !gpus.is_empty() && !devices.are_adapters() {
            command.env(NCCL_VARIABLE, if devices.use_nccl() { "1" } else { "0" });
            let nccl = NcclSettings::read(environment);
            command.envs(nccl.variables());
            command
                .envs(coord_nvidia::rank_environment(&devices.libraries()?, &host.state.root()?)?);
            for line in nccl.overridden() {
                let _ = self.events.try_send((slot, Event::Output(line)));
            }
        }
        let process = Process::spawn(command, slot, self.events.clone())?;
        let pid = process.pid;
        let rank = Rank {
            process,
            last_heard: now + START_ALLOWANCE,
            last_output: VecDeque::new(),
            killed_for: None,
            last_saved: None,
            is_idle: false,
        };
        self.by_slot.insert(slot, rank);
        Ok(pid)
    }

    pub fn pids(&self) -> impl Iterator<Item = (u32, u32)> {
        self.by_slot.iter().map(|(&slot, rank)| (slot, rank.process.pid))
    }

    pub fn send(&self, slot: u32, message: impl Into<ToRank>) {
        if let Some(rank) = self.by_slot.get(&slot) {
            rank.process.send(message);
        }
    }

    pub fn send_to_all(&self, command: &Command) {
        self.by_slot.values().for_each(|rank| rank.process.send(command.clone()));
    }

    pub fn kill_all(&mut self) {
        self.by_slot.values_mut().for_each(|rank| rank.kill("its worker ended it".into()));
    }

    /// It is judged here, where no network lies between the rank and the clock.
    /// Returns whether any was killed.
    pub fn kill_frozen(&mut self, timeout: Duration, now: Duration) -> bool {
        let is_frozen =
            |rank: &&mut Rank| rank.killed_for.is_none() && now > rank.last_heard + timeout;
        let why = || format!("it froze, and sent no heartbeat for {timeout:?}");
        self.by_slot.values_mut().filter(is_frozen).map(|rank| rank.kill(why())).count() > 0
    }

    /// Those that were killed and have yet to die, and why.
    pub fn dying(&self) -> impl Iterator<Item = (u32, &String)> {
        self.by_slot.iter().filter_map(|(&slot, rank)| Some((slot, rank.killed_for.as_ref()?)))
    }

    /// Forgets a process that has ended, and adds what the worker knows of why.
    pub fn remove_exited(&mut self, slot: u32, how: String, store: &Store) -> Option<wire::Exited> {
        let rank = self.by_slot.remove(&slot)?;
        store.remove(&draft_folder(rank.process.pid));
        let how = rank.killed_for.unwrap_or_else(|| format!("its process ended with {how}"));
        Some(wire::Exited { how, last_output: rank.last_output.into() })
    }
}
