//! Named tensors on disk.
