mod data;
mod evaluation;
mod failures;
mod invariance;
mod rig;
mod threads;
