//! Chooses the backend and the collective that go with a rank's device.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::{Context, Result};
use coord_collective::nccl::{self, Nccl};
use coord_collective::ring::{Ring, RingListener, RingOptions, Sharing};
use coord_collective::{Abort, Collective, Solo, Staged};
use coord_compute::Backend;
use coord_compute::conformance::{self, Depth};
use coord_cpu::CpuBackend;
use coord_cuda::CudaBackend;
use coord_job::{ADAPTERS_VARIABLE, DeviceKind, Form, Precision, RankAssignment, RankSpec};
use coord_nvidia::is_nccl_allowed;

use crate::wgpu;

/// Far above any step, or the wait for a large checkpoint on a slow link. A rank or host that
/// dies is noticed by the coordinator long before this.
const COLLECTIVE_DEADLINE: Duration = Duration::from_secs(30 * 60);

/// Opens the device, and checks every operation on it against the reference.
pub fn open_backend(spec: &RankSpec) -> Result<Box<dyn Backend>> {
    // A mistake in the setting is refused now, not whenever a ring first forms.
    Sharing::from_environment()?;
    let (checked, backend): (_, Box<dyn Backend>) = match spec.device {
        DeviceKind::Cpu => {
            let cpu = CpuBackend::new(spec.threads as usize)?;
            let mut cpu = cpu.in_precision(spec.job.precision)?;
            (conformance::check(&mut cpu, Depth::Quick), Box::new(cpu))
        }
        DeviceKind::Cuda => {
            let ordinal = spec.local_rank as usize;
            let mut gpu = CudaBackend::with_precision(ordinal, spec.job.precision)?;
            // The links that lead to NCCL lie in the worker's state folder, which may not stay.
            if is_nccl_allowed() {
                nccl::preload();
            }
            (gpu.check(), Box::new(gpu))
        }
        DeviceKind::Wgpu => {
            let ids = std::env::var(ADAPTERS_VARIABLE).unwrap_or_default();
            let id =
                ids.split(',').nth(spec.local_rank as usize).context("it was given no adapter")?;
            let mut gpu = wgpu::open(id, spec.job.precision)?;
            (conformance::check(&mut *gpu, Depth::Quick), gpu)
        }
    };
    checked.with_context(|| {
        format!(
            "{} failed the check before step 1, so nothing is trained on it",
            backend.description()
        )
    })?;
    Ok(backend)
}

/// A collective that is not yet connected.
pub enum Rendezvous {
    Solo,
    Ring(RingListener),
    /// The id, which only rank 0 makes.
    Nccl(Vec<u8>),
}

impl Rendezvous {
    pub fn open(spec: &RankSpec, assignment: RankAssignment) -> Result<Self> {
        Ok(match spec.device {
            _ if assignment.world_size == 1 => Self::Solo,
            DeviceKind::Cuda if is_nccl_allowed() => {
                Self::Nccl(if assignment.rank == 0 { nccl::unique_id()? } else { vec![] })
            }
            _ => Self::Ring(RingListener::bind(spec.address)?),
        })
    }

    /// What the other ranks need in order to find this one.
    pub fn contact(&self) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Solo => vec![],
            Self::Ring(listener) => listener.address()?.to_string().into_bytes(),
            Self::Nccl(id) => id.clone(),
        })
    }

    pub fn connect(
        self,
        spec: &RankSpec,
        assignment: RankAssignment,
        form: &Form,
        backend: &dyn Backend,
        abort: &Abort,
        bytes_moved: Arc<AtomicU64>,
    ) -> Result<Box<dyn Collective>> {
        let rank = assignment.rank as usize;
        let world_size = assignment.world_size as usize;
        let abort = abort.clone();
        Ok(match self {
            Self::Solo => Box::new(Solo),
            Self::Ring(listener) => {
                let options = RingOptions {
                    rank,
                    world_size,
                    next: str::from_utf8(&form.next_contact)?.parse()?,
                    secret: &form.secret,
                    // In time to name the neighbour before the coordinator sees a stall.
                    connect_deadline: spec.supervision.heartbeat_timeout * 3 / 4,
                    silence_deadline: COLLECTIVE_DEADLINE,
                    abort,
                    bytes_moved,
                };
                let ring = Ring::connect(listener, &options)?;
                match backend.transfers()? {
                    Some(transfers) => Box::new(Staged::new(ring, transfers)),
                    None => Box::new(ring),
                }
            }
            Self::Nccl(_) => {
                let backend = (backend as &dyn Any).downcast_ref().context("NCCL needs a GPU")?;
                let id = &form.first_contact;
                let mut nccl =
                    Nccl::connect(backend, id, rank, world_size, COLLECTIVE_DEADLINE, abort)?;
                if spec.job.allreduce_precision == Precision::Bf16 {
                    nccl.prepare_rounding(backend)?;
                }
                Box::new(nccl)
            }
        })
    }
}
