//! The CUDA backend, NCCL and the real programs, on stand-ins for NVIDIA's libraries.

#[allow(dead_code)]
#[path = "../emulator/mod.rs"]
mod emulator;
#[path = "../support/mod.rs"]
mod support;
#[allow(dead_code)]
#[path = "../../crates/trainer/tests/training/toy.rs"]
mod toy;

mod backend;
mod cluster;
mod doctor;
mod fast_paths;
mod faults;
mod jobs;
mod kernels;
mod ledger;
mod libraries;
mod mistakes;
mod models;
mod modern_models;
mod network;
mod plans;
mod precisions;
mod programs;
mod ranks;
mod refusals;
mod shapes;
mod sharding;
mod stand_ins;
mod step;
mod tuning;
