//! Google's `run_pretraining.py`. Our own flags and defaults are its, so only these remain.

use super::unused::{Unused, ignored};

pub const UNUSED: &[Unused] = &[
    ignored(
        "use_tpu tpu_name= tpu_zone= gcp_project= master= num_tpu_cores=",
        "coord trains on GPUs and CPUs, not TPUs",
    ),
    ignored("iterations_per_loop=", "every step is reported as it ends"),
];
