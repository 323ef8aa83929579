//! The parts of a user's that compute on the host.

/// A loss in place of cross-entropy. It runs on the host in `f32`, whatever the device, and the
/// job minimises its mean over the predictions of a batch.
pub trait Loss: Send + Sync + 'static {
    /// Returns the loss of one prediction, and writes its derivative by each logit to `grads`,
    /// which starts as zeros.
    fn compute(&self, logits: &[f32], label: usize, grads: &mut [f32]) -> f32;
}

/// A new layer, which maps each token's row to another. It runs on the host in `f32`, whatever
/// the device. Every output slice starts as zeros, `parameter_grads` aside.
pub trait Layer: Send + Sync + 'static {
    fn forward(&self, parameters: &[f32], input: &[f32], output: &mut [f32]);

    /// Writes `input_grad`, and adds to `parameter_grads`.
    fn backward(
        &self,
        parameters: &[f32],
        input: &[f32],
        output_grad: &[f32],
        input_grad: &mut [f32],
        parameter_grads: &mut [f32],
    );

    fn output_width(&self, input_width: usize) -> usize {
        input_width
    }

    /// The length of the layer's vector of parameters, which weight decay spares.
    fn parameter_count(&self, _input_width: usize) -> usize {
        0
    }

    /// What every parameter starts as.
    fn initial_value(&self) -> f32 {
        0.0
    }
}
