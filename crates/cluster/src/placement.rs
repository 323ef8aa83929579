//! Deals ranks to devices. Nothing here does I/O.

use std::collections::HashMap;
use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use coord_job::{DeviceKind, Gpu, Inventory, NCCL_VARIABLE};

use crate::hosts::{Devices, Host};

/// One rank's place. The first generation numbers ranks in this list's order.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    /// An index into the cluster's hosts.
    pub host: usize,
    pub local_rank: u32,
    /// The job's GPUs on its host, among which `local_rank` picks. Empty for a CPU rank.
    pub visible_gpus: Vec<Gpu>,
    pub threads: u32,
    pub address: IpAddr,
}

impl Member {
    pub fn gpu(&self) -> Option<&Gpu> {
        self.visible_gpus.get(self.local_rank as usize)
    }

    pub fn device(&self) -> DeviceKind {
        self.gpu().map_or(DeviceKind::Cpu, Gpu::device)
    }
}

#[derive(Clone, Copy, Default)]
pub struct ResourceRequest {
    /// `None` takes what the workers offer.
    pub device: Option<DeviceKind>,
    /// For a job that has begun on another kind of device, and is not to move to wgpu unasked.
    pub avoids_adapters: bool,
    /// For `coord run`, whose programs take no adapter, and bring their own NCCL.
    pub is_for_programs: bool,
    /// `None` shares a machine's processors among its ranks.
    pub threads: Option<u32>,
    /// `--nproc_per_node`. `None` takes all that the hosts file gives.
    pub ranks_per_host: Option<u32>,
    /// On the user's own machine, those ranks may outnumber the GPUs, as under torchrun.
    pub may_share_gpus: bool,
}

impl ResourceRequest {
    /// For the hosts that join a job on this kind of device later.
    pub fn once_on(self, kind: DeviceKind) -> Self {
        match kind {
            DeviceKind::Wgpu => Self { device: Some(kind), ..self },
            _ => Self { avoids_adapters: true, ..self },
        }
    }
}

pub fn place(hosts: &[(&Host, &Inventory)], request: ResourceRequest) -> Result<Vec<Member>> {
    check_distinct(hosts)?;
    check_adapters(hosts, request)?;
    check_device_kinds(hosts, request.device)?;
    if !request.is_for_programs {
        check_collectives(hosts)?;
    }
    let chosen = hosts.iter().map(|(host, inventory)| choose(host, inventory, request));
    let chosen: Vec<_> = chosen.collect::<Result<_>>()?;
    let mut ranks_on_machine: HashMap<&str, u32> = HashMap::new();
    for ((_, inventory), chosen) in hosts.iter().zip(&chosen) {
        *ranks_on_machine.entry(&inventory.machine).or_default() += chosen.len() as u32;
    }
    // A worker that we reach over loopback shares our machine, which others know by another address.
    let our_address = hosts
        .iter()
        .map(|(_, inventory)| inventory.coordinator_address)
        .find(|ip| !ip.is_loopback());
    let mut members = Vec::new();
    for (host, ((_, inventory), chosen)) in hosts.iter().zip(chosen).enumerate() {
        let gpus: Vec<Gpu> = chosen
            .iter()
            .filter_map(|&index| inventory.gpus.get(index as usize))
            .cloned()
            .collect();
        let share = (inventory.processors / ranks_on_machine[&*inventory.machine]).max(1);
        let address = our_address.filter(|_| inventory.worker_address.is_loopback());
        members.extend((0..chosen.len() as u32).map(|local_rank| Member {
            host,
            local_rank,
            visible_gpus: gpus.clone(),
            threads: request.threads.unwrap_or(share),
            address: address.unwrap_or(inventory.worker_address),
        }));
    }
    Ok(members)
}

fn check_distinct(hosts: &[(&Host, &Inventory)]) -> Result<()> {
    let mut seen = HashMap::new();
    for (host, inventory) in hosts {
        if let Some(other) = seen.insert(&inventory.worker_id, host) {
            bail!(
                "{other} and {host} are the same worker under two names. Keep one of them in the hosts file"
            );
        }
    }
    Ok(())
}

fn check_adapters(hosts: &[(&Host, &Inventory)], request: ResourceRequest) -> Result<()> {
    let Some((host, _)) = hosts.iter().find(|(_, it)| it.device() == DeviceKind::Wgpu) else {
        return Ok(());
    };
    ensure!(
        !request.is_for_programs,
        "{host} offers GPUs for wgpu, which only `coord launch` trains on. Start its coord-worker with --cpu_slots N"
    );
    ensure!(
        !request.avoids_adapters || request.device.is_some(),
        "{host} offers GPUs for wgpu, and this job has trained on another kind of device. To move it, launch it with --device wgpu"
    );
    Ok(())
}

fn check_collectives(hosts: &[(&Host, &Inventory)]) -> Result<()> {
    let one_that = |uses_nccl| hosts.iter().find(|(_, it)| it.uses_nccl == uses_nccl);
    let Some(((with, _), (without, _))) = one_that(true).zip(one_that(false)) else {
        return Ok(());
    };
    bail!(
        "{with} uses NCCL and {without} does not, so their ranks cannot meet. Install it on every host, \
         as `coord doctor` says, or start every coord-worker with {NCCL_VARIABLE}=0"
    )
}

fn check_device_kinds(hosts: &[(&Host, &Inventory)], wanted: Option<DeviceKind>) -> Result<()> {
    if let Some((host, _)) = hosts.iter().find(|(_, inventory)| offered(inventory) == 0) {
        bail!(
            "{host} offers no GPU. Check `coord doctor` and CUDA_VISIBLE_DEVICES there, or to train on \
             its processors start coord-worker with --cpu_slots 1"
        );
    }
    let offer = |kind| match kind {
        DeviceKind::Cpu => "CPU slots",
        DeviceKind::Cuda => "GPUs for CUDA",
        DeviceKind::Wgpu => "GPUs for wgpu",
    };
    let mut kinds = hosts.iter().map(|(host, inventory)| (host, inventory.device()));
    let Some((host, kind)) = kinds.next() else { return Ok(()) };
    if let Some((other, its_kind)) = kinds.find(|&(_, it)| it != kind) {
        bail!(
            "{host} offers {} and {other} offers {}, which cannot share a job. List hosts of one kind",
            offer(kind),
            offer(its_kind)
        );
    }
    let Some(wanted) = wanted.filter(|&it| it != kind) else { return Ok(()) };
    let lack = if kind == DeviceKind::Cpu { "no GPU, " } else { "" };
    let flag = if wanted == DeviceKind::Cpu {
        "--cpu_slots N".into()
    } else {
        format!("--device {wanted}")
    };
    bail!(
        "--device {wanted}, but {host} offers {lack}only {}. Start its coord-worker with {flag}, or give --device {kind}",
        offer(kind)
    )
}

fn offered(inventory: &Inventory) -> u32 {
    inventory.cpu_slots.max(inventory.gpus.len() as u32)
}

/// Fits `--nproc_per_node` to the host's line in the hosts file.
fn devices(host: &Host, inventory: &Inventory, request: ResourceRequest) -> Result<Devices> {
    let Some(wanted) = request.ranks_per_host else { return Ok(host.devices.clone()) };
    if request.may_share_gpus && wanted as usize > inventory.gpus.len() {
        return Ok(Devices::All);
    }
    let (listed, devices) = match &host.devices {
        Devices::All => (wanted, Devices::First(wanted)),
        &Devices::First(slots) => (slots, Devices::First(wanted)),
        Devices::Listed(gpus) => {
            let first = gpus.iter().copied().take(wanted as usize).collect();
            (gpus.len() as u32, Devices::Listed(first))
        }
    };
    ensure!(
        wanted <= listed,
        "--nproc_per_node is {wanted}, but the hosts file gives {host} only {listed}. Ask for fewer"
    );
    Ok(devices)
}

/// Indices into what the worker offers.
fn choose(host: &Host, inventory: &Inventory, request: ResourceRequest) -> Result<Vec<u32>> {
    let offered = offered(inventory);
    let unit = if inventory.gpus.is_empty() { "CPU slots" } else { "GPUs" };
    Ok(match &devices(host, inventory, request)? {
        Devices::All => (0..offered).collect(),
        &Devices::First(slots) => {
            ensure!(
                slots <= offered,
                "{slots} ranks are asked of {host}, whose {unit} number {offered}. Ask for fewer"
            );
            (0..slots).collect()
        }
        Devices::Listed(listed) => {
            if let Some(missing) = listed.iter().find(|&&index| index >= offered) {
                bail!(
                    "gpus= names {missing}, but the {unit} of {host} are numbered 0 to {}. Choose among those",
                    offered - 1
                );
            }
            listed.clone()
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(name: &str, devices: Devices, gpus: usize, cpu_slots: u32) -> (Host, Inventory) {
        let gpu = |index| Gpu {
            uuid: format!("GPU-{name}{index}"),
            name: "card".into(),
            memory_bytes: 1,
            architecture: 80,
            wgpu: None,
        };
        let inventory = Inventory {
            worker_id: name.into(),
            machine: name.into(),
            processors: 8,
            gpus: (0..gpus).map(gpu).collect(),
            uses_nccl: gpus > 0,
            cpu_slots,
            memory_bytes: None,
            tasks: vec![],
            worker_address: [127, 0, 0, 1].into(),
            coordinator_address: [127, 0, 0, 1].into(),
        };
        (Host { name: name.into(), port: 7070, devices, label: None }, inventory)
    }

    fn placed(hosts: &[(Host, Inventory)], device: Option<DeviceKind>) -> Result<Vec<Member>> {
        let hosts: Vec<_> = hosts.iter().map(|(host, inventory)| (host, inventory)).collect();
        place(&hosts, ResourceRequest { device, ..ResourceRequest::default() })
    }

    #[test]
    fn each_rank_sees_the_jobs_gpus_on_its_host_and_picks_its_own() {
        let hosts =
            [host("a", Devices::Listed(vec![3, 1]), 4, 0), host("b", Devices::First(1), 4, 0)];
        let members = placed(&hosts, None).unwrap();
        let own: Vec<_> =
            members.iter().map(|member| member.gpu().unwrap().uuid.as_str()).collect();
        assert_eq!(own, ["GPU-a3", "GPU-a1", "GPU-b0"]);
        assert_eq!(
            members.iter().map(|member| member.visible_gpus.len()).collect::<Vec<_>>(),
            [2, 2, 1]
        );
    }

    #[test]
    fn workers_on_one_machine_share_its_processors() {
        let mut hosts = [
            host("a", Devices::All, 0, 3),
            host("b", Devices::All, 0, 1),
            host("c", Devices::All, 0, 1),
        ];
        hosts[1].1.machine = "a".into();
        let threads: Vec<_> =
            placed(&hosts, None).unwrap().iter().map(|member| member.threads).collect();
        assert_eq!(threads, [2, 2, 2, 2, 8]);
    }

    #[test]
    fn a_loopback_host_is_announced_by_the_address_that_others_see() {
        let mut hosts = [host("localhost", Devices::All, 0, 1), host("far", Devices::All, 0, 1)];
        let near = IpAddr::from([192, 0, 2, 1]);
        let far = IpAddr::from([192, 0, 2, 2]);
        hosts[1].1.coordinator_address = near;
        hosts[1].1.worker_address = far;
        let addresses: Vec<_> =
            placed(&hosts, None).unwrap().iter().map(|member| member.address).collect();
        assert_eq!(addresses, [near, far]);
    }

    #[test]
    fn a_job_keeps_to_wgpu_or_away_from_it_and_to_one_collective() {
        let [cpu, cuda, mut ring, mut wgpu] = [(0, 1), (1, 0), (1, 0), (1, 0)]
            .map(|(gpus, slots)| host("a", Devices::All, gpus, slots));
        (ring.1.uses_nccl, ring.1.worker_id) = (false, "b".into());
        wgpu.1.gpus[0].wgpu = Some(coord_job::WgpuTraits { has_f16: true, is_software: false });
        let outcome = |hosts: &[&(Host, Inventory)], request| {
            let hosts: Vec<_> = hosts.iter().map(|(host, inventory)| (host, inventory)).collect();
            place(&hosts, request)
                .map_or_else(|error| error.to_string(), |it| it[0].device().to_string())
        };
        let any = ResourceRequest::default();
        let for_programs = ResourceRequest { is_for_programs: true, ..any };
        assert_eq!(outcome(&[&wgpu], any), "wgpu");
        assert!(outcome(&[&wgpu], any.once_on(DeviceKind::Cpu)).contains("To move it"));
        assert!(outcome(&[&cpu], any.once_on(DeviceKind::Wgpu)).contains("only CPU slots"));
        assert!(outcome(&[&wgpu], for_programs).contains("only `coord launch`"));
        assert!(outcome(&[&cuda, &ring], any).contains("cannot meet"));
        assert_eq!(outcome(&[&cuda, &ring], for_programs), "cuda");
    }

    #[test]
    fn what_a_host_cannot_give_is_refused() {
        let cases = [
            (vec![host("a", Devices::First(3), 2, 0)], None, "3 ranks are asked of a"),
            (vec![host("a", Devices::Listed(vec![2]), 2, 0)], None, "numbered 0 to 1"),
            (vec![host("a", Devices::All, 0, 0)], None, "a offers no GPU"),
            (vec![host("a", Devices::All, 0, 1)], Some(DeviceKind::Cuda), "only CPU slots"),
            (vec![host("a", Devices::All, 1, 0)], Some(DeviceKind::Cpu), "with --cpu_slots N"),
            (vec![host("a", Devices::All, 1, 0)], Some(DeviceKind::Wgpu), "with --device wgpu"),
            (
                vec![host("a", Devices::All, 1, 0), host("b", Devices::All, 0, 1)],
                None,
                "cannot share a job",
            ),
        ];
        for (hosts, device, expected) in cases {
            let message = placed(&hosts, device).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
