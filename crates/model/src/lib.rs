//! Layers, architectures, losses and optimizers.
