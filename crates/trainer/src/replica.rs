//! One rank's copy of the state of training, and the ways in which it comes and goes.

use std::path::Path;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use coord_checkpoint::{OPTIMIZER_FILE, Progress, TensorFile, WEIGHTS_FILE};
use coord_collective::Collective;
use coord_compute::ops::muon::Products;
use coord_compute::{Backend, Buffer, HostStorage};
use coord_job::{Algorithms, Job, refuse};
use coord_model::{Assembly, StoredTensor, Weights, initialize};
use coord_optim::Optimizer;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::ORDER_VERSION;
use crate::copy_on_write::CopyOnWrite;
use crate::state::TrainerState;
use crate::tuning;

/// Weights in one download of a checksum.
const HASHED_AT_ONCE: usize = 1 << 20;

pub(crate) struct Replica {
    pub weights: Weights,
    pub optimizer: Optimizer,
    /// `None` while the buffers do not hold the whole state of any step.
    pub state: Option<TrainerState>,
    /// Those that the job's products take. They are stored and shared with the state.
    pub algorithms: Algorithms,
    /// The fastest way to multiply that gives every rank's device the same bits.
    pub products: Products,
    /// Those of the snapshots of this step.
    views: Vec<Weak<CopyOnWrite>>,
    /// Last, so that it outlives its buffers.
    pub backend: Box<dyn Backend>,
}

impl Replica {
    pub fn allocate(mut backend: Box<dyn Backend>, assembly: &Assembly, job: &Job) -> Result<Self> {
        let weights = Weights::allocate(&mut *backend, &assembly.layout)?;
        let optimizer =
            Optimizer::allocate(&mut *backend, &job.recipe.optimizer, &assembly.layout)?;
        Ok(Self {
            weights,
            optimizer,
            state: None,
            algorithms: Algorithms::default(),
            products: Products::OneByOne,
            views: Vec::new(),
            backend,
        })
    }

    pub fn is_on_host(&self) -> bool {
        self.weights.values().storage::<HostStorage>().is_some()
    }

    /// The buffers that a checkpoint holds, with their tensors: the weights, then the optimizer's.
    pub fn saved_buffers(&self) -> Vec<(Buffer, Vec<StoredTensor>)> {
        let weights = (self.weights.values().clone(), self.weights.layout().tensors().to_vec());
        let state = self.optimizer.state().iter();
        let state = state.map(|(layout, buffer)| (buffer.clone(), layout.tensors.clone()));
        [weights].into_iter().chain(state).collect()
    }

    pub fn saved_len(&self) -> usize {
        self.saved_buffers().iter().map(|(buffer, _)| buffer.len()).sum()
    }

    /// Copies the saved buffers end to end.
    pub fn download(&mut self, mut target: &mut [f32]) -> Result<()> {
        for (buffer, _) in self.saved_buffers() {
            let part;
            (part, target) = target.split_at_mut(buffer.len());
            self.backend.download(&buffer, bytemuck::cast_slice_mut(part))?;
        }
        Ok(())
    }

    /// Keeps showing a tensor in host memory as it is now.
    pub fn view(&mut self, tensor: &Buffer) -> Arc<CopyOnWrite> {
        let view = Arc::new(CopyOnWrite::new(tensor));
        self.views.push(Arc::downgrade(&view));
        view
    }

    /// Comes before anything that writes the weights or the optimizer's state.
    pub fn detach_views(&mut self) {
        self.views.drain(..).filter_map(|view| view.upgrade()).for_each(|view| view.detach());
    }

    pub fn state(&self) -> Result<TrainerState> {
        self.state.context("this rank has no weights yet")
    }

    pub fn initialize(
        &mut self,
        assembly: &Assembly,
        job: &Job,
        folder: Option<&Path>,
    ) -> Result<()> {
        self.detach_views();
        self.state = None;
        let backend = &mut *self.backend;
        initialize(backend, assembly, &self.weights, job.recipe.seed, folder)?.warn();
        self.optimizer.reset(backend)?;
        self.state = Some(TrainerState::new(job, 0, None));
        Ok(())
    }

    pub fn restore(&mut self, job: &Job, dir: &Path) -> Result<()> {
        let Progress { step, order_version } = coord_checkpoint::progress(dir)?;
        if order_version != ORDER_VERSION {
            refuse!(
                "{} follows version {order_version} of the data order, and this coord has version \
                 {ORDER_VERSION}; resume it with the release that wrote it",
                dir.display()
            );
        }
        coord_checkpoint::verify(dir)?;
        let counters = coord_checkpoint::counters(dir)?;
        self.algorithms = coord_checkpoint::algorithms(dir)?;
        self.detach_views();
        self.state = None;
        let backend = &mut *self.backend;
        let mut file = TensorFile::open(&dir.join(WEIGHTS_FILE))?;
        load(backend, &mut file, self.weights.layout().tensors(), self.weights.values())?;
        let mut file = TensorFile::open(&dir.join(OPTIMIZER_FILE))?;
        for (layout, buffer) in self.optimizer.state() {
            load(backend, &mut file, &layout.tensors, buffer)?;
        }
        self.weights.refresh_working(backend)?;
        self.state = Some(TrainerState::new(job, step, counters));
        Ok(())
    }

    /// Gives every rank the state of rank `source`. Nothing is sent if all have it already.
    pub fn share(&mut self, collective: &mut dyn Collective, source: usize) -> Result<()> {
        let mut offered = TrainerState::encode(self.state.filter(|_| collective.rank() == source));
        collective.sum_counters(&mut offered)?;
        let state = TrainerState::decode(offered).with_context(|| {
            format!("rank {source} is to send its weights to the others, but has none")
        })?;
        // They come first, so that no rank has the state without them if this breaks off.
        if tuning::is_tuned(&*self.backend) {
            self.algorithms = tuning::broadcast(collective, &self.algorithms, source)?;
        }
        let mut lacking = [u64::from(self.state != Some(state))];
        collective.sum_counters(&mut lacking)?;
        if lacking == [0] {
            return Ok(());
        }
        self.detach_views();
        self.state.take_if(|own| *own != state);
        // A broadcast that breaks off spoils its target, so a rank that has this state already
        // takes it into the gradients, and throws it away.
        let has_it = self.state.is_some() && collective.rank() != source;
        let grads = self.weights.grads();
        let mut broadcast = |buffer: &Buffer| {
            let target = if has_it { &grads.prefix(buffer.len()) } else { buffer };
            collective.broadcast(target, source)
        };
        broadcast(self.weights.values())?;
        if state.steps > 0 {
            self.optimizer.state().iter().try_for_each(|(_, buffer)| broadcast(buffer))?;
        } else if self.state.is_none() {
            self.optimizer.reset(&mut *self.backend)?;
        }
        if has_it {
            self.backend.zero(&grads)?;
        }
        self.weights.refresh_working(&mut *self.backend)?;
        self.state = Some(state);
        Ok(())
    }

    /// For an update that multiplies matrices, and must still leave the replicas identical.
    pub fn compare_devices(&mut self, collective: &mut dyn Collective) -> Result<()> {
        let own = xxh3_64(self.backend.product_fingerprint().as_bytes()) >> 24;
        let mut sum = [own];
        collective.sum_counters(&mut sum)?;
        let is_unlike = sum != [own * collective.world_size() as u64];
        let mut ranks = [is_unlike, !self.backend.batches_products()].map(u64::from);
        collective.sum_counters(&mut ranks)?;
        let products = match ranks {
            [0, 0] => Products::Batched,
            [0, _] => Products::OneByOne,
            _ => Products::Portable,
        };
        if products == Products::Portable && self.products != products && collective.rank() == 0 {
            tracing::warn!(
                "the ranks differ in their GPU, version of cuBLASLt or instruction set, so Muon \
                 takes a slower matrix product that gives them all the same bits"
            );
        }
        self.products = products;
        Ok(())
    }

    pub fn peak_flops_of_all(&self, collective: &mut dyn Collective) -> Result<Option<f64>> {
        let mut sums = self.backend.peak_flops().map_or([0, 1], |peak| [(peak / 1e6) as u64, 0]);
        collective.sum_counters(&mut sums)?;
        let [megaflops, unknown] = sums;
        Ok((unknown == 0).then_some(megaflops as f64 * 1e6))
    }

    pub fn checksum(&mut self) -> Result<u64> {
        self.state()?;
        let values = self.weights.values();
        let mut hash = Xxh3Default::new();
        let mut bytes = Vec::new();
        for start in (0..values.len()).step_by(HASHED_AT_ONCE) {
            let part = values.slice(start..values.len().min(start + HASHED_AT_ONCE));
            bytes.resize(part.bytes(), 0);
            self.backend.download(&part, &mut bytes)?;
            hash.update(&bytes);
        }
        Ok(hash.digest())
    }
}

fn load(
    backend: &mut dyn Backend,
    file: &mut TensorFile,
    tensors: &[StoredTensor],
    flat: &Buffer,
) -> Result<()> {
    let mut staging = Vec::new();
    for tensor in tensors {
        staging.resize(tensor.range.len(), 0.0);
        file.read(&tensor.name, &tensor.shape, &mut staging)?;
        tensor.arrange(&mut staging);
        backend.upload(bytemuck::cast_slice(&staging), &flat.slice(tensor.range.clone()))?;
    }
    Ok(())
}
