mod data;
mod evaluation;
mod failures;
mod invariance;
mod recovery;
mod rig;
mod threads;
mod toy;
