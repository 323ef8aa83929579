//! Finding and loading NVIDIA's libraries; devices, streams and buffers.
