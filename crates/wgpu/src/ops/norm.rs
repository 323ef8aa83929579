//! LayerNorm and RMSNorm.

use coord_compute::ops::{AddNorm, AddNormBackward, NormKind};

use super::*;
use crate::column_sums::{add_products, add_rows};
use crate::kernel::masks;
use crate::kernels::{Norm, NormBackward};

impl Run for AddNorm<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        let call = Norm {
            input: self.input,
            gain: self.gain,
            inverse_deviation: self.inverse_deviation,
            output: self.output,
            origins: self.dropout.map(|it| it.origins),
            residual: self.residual,
            sum: self.sum,
            bias: self.bias,
            width: self.width,
            is_centred: self.kind == NormKind::Layer,
            epsilon: self.epsilon,
            masks: masks(self.dropout),
        };
        gpu.launch_groups(self.inverse_deviation.len(), call)
    }
}

impl Run for AddNormBackward<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        add_products(gpu, self.grad, self.width, self.normalised, self.gain_grad)?;
        add_rows(gpu, self.grad, self.bias_grad)?;
        let call = NormBackward {
            normalised: self.normalised,
            inverse_deviation: self.inverse_deviation,
            gain: self.gain,
            grad: self.grad,
            input_grad: self.input_grad,
            origins: self.dropout.map(|it| it.origins),
            sum_grad: self.sum_grad,
            width: self.width,
            is_centred: self.kind == NormKind::Layer,
            masks: masks(self.dropout),
        };
        gpu.launch_groups(self.inverse_deviation.len(), call)?;
        add_rows(gpu, self.input_grad, self.input_bias_grad)
    }
}
