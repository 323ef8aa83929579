mod config;
mod data;
mod gradients;
mod import;
mod rig;
