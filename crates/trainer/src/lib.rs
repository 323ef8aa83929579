//! The data order and the step loop.
