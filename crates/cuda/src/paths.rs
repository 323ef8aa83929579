//! The fast paths, each of which has a plain counterpart, and the check that chooses between them.

use std::thread::available_parallelism;

use anyhow::{Context, Result};
use coord_compute::LayerShape;
use coord_compute::conformance::{self, Depth, Oracle, layers};
use coord_compute::ops::linear::Dense;
use coord_cpu::CpuBackend;

use crate::CudaBackend;
use crate::ops::classify;

/// Set to anything but 0, it keeps a GPU to the plain paths.
pub const PLAIN_KERNELS_VARIABLE: &str = "COORD_PLAIN_KERNELS";

/// The threads of a check on the CPU. The ranks of a host all check at the same time.
const MOST_THREADS: usize = 4;
const CPU: Oracle =
    || Ok(Box::new(CpuBackend::new(available_parallelism()?.get().min(MOST_THREADS))?));

/// Which fast paths may be taken, where an operation's shapes allow.
#[derive(Clone, Copy)]
pub(crate) struct Paths {
    pub(crate) packs: bool,
    pub(crate) fused_norm: bool,
    pub(crate) epilogues: bool,
    pub(crate) fused_attention: bool,
}

impl Paths {
    fn all(on: bool) -> Self {
        Self { packs: on, fused_norm: on, epilogues: on, fused_attention: on }
    }

    pub(crate) fn asked_for() -> Self {
        Self::all(!plain_is_asked_for())
    }
}

pub(crate) fn plain_is_asked_for() -> bool {
    std::env::var_os(PLAIN_KERNELS_VARIABLE).is_some_and(|it| !it.is_empty() && it != "0")
}

struct FastPath {
    name: &'static str,
    switch: fn(&mut Paths) -> &mut bool,
    /// Whether the case of this name takes it.
    is_taken_by: fn(&str) -> bool,
}

/// A path comes after those that it builds on.
const FAST_PATHS: [FastPath; 4] = [
    FastPath {
        name: "16-byte loads",
        switch: |paths| &mut paths.packs,
        is_taken_by: |case| !case.starts_with("attention"),
    },
    FastPath {
        name: "fused norms",
        switch: |paths| &mut paths.fused_norm,
        is_taken_by: |case| case.starts_with("add_norm"),
    },
    FastPath {
        name: "cuBLASLt's epilogues",
        switch: |paths| &mut paths.epilogues,
        is_taken_by: |case| case.starts_with("linear "),
    },
    FastPath {
        name: "fused attention",
        switch: |paths| &mut paths.fused_attention,
        is_taken_by: |case| case.starts_with("attention"),
    },
];

impl CudaBackend {
    /// The check before a job's first step. It fails if a plain kernel disagrees with the
    /// reference; a fast path that does is turned off, with a warning. As after
    /// [`conformance::run`], a model must reserve afterwards.
    pub fn check(&mut self) -> Result<()> {
        let mut wanted = std::mem::replace(&mut self.paths, Paths::all(false));
        conformance::check(self, Depth::Quick)?;
        for FastPath { name, switch, is_taken_by } in FAST_PATHS {
            if !*switch(&mut wanted) {
                continue;
            }
            *switch(&mut self.paths) = true;
            let Err(error) = conformance::check_some(self, is_taken_by) else { continue };
            *switch(&mut self.paths) = false;
            // A kernel that has crashed takes the whole context with it.
            conformance::check_some(self, is_taken_by).with_context(|| {
                format!("the GPU fails after {name} ({error:#}); set {PLAIN_KERNELS_VARIABLE}=1")
            })?;
            tracing::warn!("training goes on with plain kernels in place of {name}: {error:#}");
        }
        Ok(())
    }

    /// Likewise for one of the job's own layers, unless it has passed before.
    pub(crate) fn check_layer(&mut self, layer: LayerShape) -> Result<()> {
        if self.checked_layers.contains(&layer) {
            return Ok(());
        }
        if let LayerShape::Classifier(shape) = layer {
            for product in classify::products(self.precision, shape) {
                self.check_layer(LayerShape::Linear(Dense::from(product).unbiased()))?;
            }
        }
        let limits = self.scratch()?.limits;
        if let Err(error) = layers::check(CPU, self, &limits, layer) {
            let Some(name) = self.turn_off_the_path_that_fails(layer)? else { return Err(error) };
            tracing::warn!("training goes on with plain kernels in place of {name}: {error:#}");
        }
        self.checked_layers.push(layer);
        Ok(())
    }

    fn turn_off_the_path_that_fails(&mut self, layer: LayerShape) -> Result<Option<&'static str>> {
        let limits = self.scratch()?.limits;
        for FastPath { name, switch, is_taken_by } in FAST_PATHS.into_iter().rev() {
            if is_taken_by(layers::operation(layer)) && std::mem::take(switch(&mut self.paths)) {
                if layers::check(CPU, self, &limits, layer).is_ok() {
                    return Ok(Some(name));
                }
                *switch(&mut self.paths) = true;
            }
        }
        Ok(None)
    }
}
