//! Telling the user which of a job's layers take a plain path, and why.

use coord_compute::ops::LinearShape;
use coord_compute::{Backend, LayerShape};

use crate::CudaBackend;
use crate::launch::WIDE;
use crate::ops::attention::fused::Fused;
use crate::ops::norm::MOST_FUSED_COLUMNS;
use crate::paths::{PLAIN_KERNELS_VARIABLE, plain_is_asked_for};

impl CudaBackend {
    /// Warns of each cause once. It follows the check of `layers`, which tries cuBLASLt's epilogues.
    pub(crate) fn warn_of_slow_layers(&mut self, layers: &[LayerShape]) {
        for cause in self.causes(layers) {
            if !self.known_causes.contains(&cause) {
                tracing::warn!("on {}, {cause}", self.description());
                self.known_causes.push(cause);
            }
        }
    }

    fn causes(&self, layers: &[LayerShape]) -> Vec<String> {
        if plain_is_asked_for() {
            return vec![format!(
                "every layer runs on plain kernels, which are much slower, because \
                 {PLAIN_KERNELS_VARIABLE} is set"
            )];
        }
        let epilogues = self.lacks_an_epilogue.get().then(|| {
            "some biases and activations take a pass of their own, which is a little slower, \
             because cuBLASLt has no algorithm that adds them to those products"
                .into()
        });
        layers.iter().filter_map(|&layer| self.cause(layer)).chain(epilogues).collect()
    }

    fn cause(&self, layer: LayerShape) -> Option<String> {
        match layer {
            LayerShape::Attention { heads, .. } => {
                let obstacle = Fused::new(self, heads.size, heads.bias.is_some()).err()?;
                Some(format!(
                    "attention runs on plain kernels, which are much slower, because {obstacle}"
                ))
            }
            LayerShape::Norm { width, .. } => unpacked(width).or_else(|| {
                (width > MOST_FUSED_COLUMNS).then(|| {
                    format!(
                        "norms run on plain kernels, which are slower, because their width is \
                         {width}; fused ones take up to {MOST_FUSED_COLUMNS}"
                    )
                })
            }),
            LayerShape::Linear(layer) => {
                unpacked(layer.shape.inputs).or_else(|| unpacked(layer.output_width()))
            }
            // Any number of classes is padded.
            LayerShape::Classifier(LinearShape { inputs, .. }) => unpacked(inputs),
        }
    }
}

fn unpacked(width: usize) -> Option<String> {
    (!width.is_multiple_of(WIDE)).then(|| {
        format!(
            "layers of width {width} run on plain kernels, which are slower, because that is not \
             a multiple of {WIDE}"
        )
    })
}
