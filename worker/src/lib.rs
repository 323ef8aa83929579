//! The daemon that offers a host's devices and supervises its ranks.
