//! The reference, and the suite that holds other backends to it.

mod faults;
mod gradients;
mod intercept;
mod layers;
