//! Which of a job's layers take a plain path, and why.

use anyhow::Result;
use coord_compute::LayerShape;
use coord_compute::ops::LinearShape;

use crate::gpu::Gpu;
use crate::launch::WIDE;
use crate::ops::attention::fused::Fused;
use crate::ops::norm::MOST_FUSED_COLUMNS;
use crate::paths::{PLAIN_KERNELS_VARIABLE, Path, Paths};

/// A cause may come more than once.
pub fn causes(gpu: &Gpu, layers: &[LayerShape], lacks_an_epilogue: bool) -> Result<Vec<String>> {
    let off = Paths::turned_off()?;
    if off.are_all() {
        return Ok(vec![format!(
            "every layer runs on plain kernels, which are much slower, because \
             {PLAIN_KERNELS_VARIABLE} is set"
        )]);
    }
    let names: Vec<_> = off.iter().map(Path::description).collect();
    let asked = (!names.is_empty()).then(|| {
        format!("{PLAIN_KERNELS_VARIABLE} turns off these fast paths: {}", names.join(", "))
    });
    let epilogues = lacks_an_epilogue.then(|| {
        "some biases and activations take a pass of their own, which is a little slower, because \
         cuBLASLt has no algorithm that adds them to those products"
            .into()
    });
    Ok(layers.iter().filter_map(|&layer| cause(gpu, layer)).chain(epilogues).chain(asked).collect())
}

fn cause(gpu: &Gpu, layer: LayerShape) -> Option<String> {
    match layer {
        LayerShape::Attention { heads, .. } => {
            let obstacle = Fused::new(gpu, heads.size, heads.bias.is_some()).err()?;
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

fn unpacked(width: usize) -> Option<String> {
    (!width.is_multiple_of(WIDE)).then(|| {
        format!(
            "layers of width {width} run on plain kernels, which are slower, because that is not \
             a multiple of {WIDE}"
        )
    })
}
