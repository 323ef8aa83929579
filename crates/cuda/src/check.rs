//! The checks before step 1, which turn off a fast path that disagrees with the reference.

use anyhow::{Context, Result};
use coord_compute::LayerShape;
use coord_compute::conformance::{self, Depth, layers};
use coord_compute::ops::linear::Dense;
use coord_cpu::ORACLE;

use crate::backend::CudaBackend;
use crate::ops::classify;
use crate::paths::{PLAIN_KERNELS_VARIABLE, Path, Paths};

/// Whether the case of some name can take the path.
fn is_taken_by(path: Path) -> fn(&str) -> bool {
    match path {
        Path::Packs => |case| !case.starts_with("attention"),
        Path::MergedSums => |_| true,
        Path::FusedNorm => |case| case.starts_with("add_norm"),
        Path::Epilogues | Path::Gelu | Path::Dgelu | Path::Tuning => {
            |case| case.starts_with("linear")
        }
        Path::FusedAttention | Path::TallWarps => |case| case.starts_with("attention"),
        Path::BiasSums => |case| case.starts_with("add_norm") || case.starts_with("attention"),
        Path::BatchedProducts => |case| case.starts_with("muon"),
    }
}

fn warn_of(path: Path, error: &anyhow::Error) {
    let name = path.description();
    tracing::warn!("training goes on with plain kernels in place of {name}: {error:#}");
}

impl CudaBackend {
    /// The check before a job's first step. It fails if a plain kernel disagrees with the
    /// reference; a fast path that does is turned off, with a warning. As after
    /// [`conformance::run`], a model must reserve afterwards.
    pub fn check(&mut self) -> Result<()> {
        let wanted = self.paths();
        self.set_paths(Paths::default());
        conformance::check(self, Depth::Quick)?;
        self.set_paths(wanted);
        let Err(error) = conformance::check(self, Depth::Quick) else { return Ok(()) };
        self.set_paths(Paths::default());
        // A kernel that has crashed takes the whole context with it.
        conformance::check(self, Depth::Quick).with_context(|| {
            format!(
                "the GPU fails after its fast paths ({error:#}); set {PLAIN_KERNELS_VARIABLE}=1"
            )
        })?;
        for path in wanted.iter() {
            let sound = self.paths();
            self.set_paths(sound.with(path));
            if let Err(error) = conformance::check_some(self, is_taken_by(path)) {
                self.set_paths(sound);
                warn_of(path, &error);
            }
        }
        conformance::check(self, Depth::Quick)
    }

    /// Likewise for the job's own layers. Once a path is turned off, those that have passed on it
    /// run other code, and are checked again.
    pub(crate) fn check_own_layers(&mut self, layers: &[LayerShape]) -> Result<()> {
        let paths = self.paths();
        layers.iter().try_for_each(|&layer| self.check_layer(layer))?;
        if self.paths() == paths { Ok(()) } else { self.check_own_layers(layers) }
    }

    /// Unless it has passed before.
    fn check_layer(&mut self, layer: LayerShape) -> Result<()> {
        if self.checked_layers.contains(&layer) {
            return Ok(());
        }
        if let LayerShape::Classifier(shape) = layer {
            for product in classify::products(self.gpu().precision, shape) {
                self.check_layer(LayerShape::Linear(Dense::from(product).unbiased()))?;
            }
        }
        let limits = self.gpu().scratch()?.limits;
        if let Err(error) = layers::check(ORACLE, self, &limits, layer) {
            let Some(path) = self.turn_off_the_path_that_fails(layer)? else { return Err(error) };
            warn_of(path, &error);
            self.checked_layers.clear();
        }
        self.checked_layers.push(layer);
        Ok(())
    }

    fn turn_off_the_path_that_fails(&mut self, layer: LayerShape) -> Result<Option<Path>> {
        let limits = self.gpu().scratch()?.limits;
        let all = self.paths();
        for path in all.iter().rev().filter(|&path| is_taken_by(path)(layers::operation(layer))) {
            self.set_paths(all.without(path));
            if layers::check(ORACLE, self, &limits, layer).is_ok() {
                return Ok(Some(path));
            }
        }
        self.set_paths(all);
        Ok(None)
    }
}
