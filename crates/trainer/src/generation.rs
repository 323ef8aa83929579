//! A rank's part in one generation.

use std::ops::Range;

use coord_collective::Collective;
use coord_job::Job;
use coord_model::{Assembly, Profiler};

use crate::loader::Loader;
use crate::network_share::NetworkWatch;
use crate::replica::Replica;
use crate::workspace::Workspace;

pub(crate) struct Generation {
    pub collective: Box<dyn Collective>,
    /// This rank's share of each batch.
    pub slots: Range<u32>,
    pub profiler: Profiler,
    pub network_watch: NetworkWatch,
    /// Of all its devices together, if each one's is known.
    pub peak_flops: Option<f64>,
    /// False after a failure, which leaves the collective and the gradients in an unknown state.
    pub usable: bool,
}

/// The parts of a trainer that has joined a generation, for a step or an evaluation to work with.
pub(crate) struct Joined<'a> {
    pub job: &'a Job,
    pub assembly: &'a Assembly,
    pub loader: &'a mut Loader,
    pub collective: &'a mut dyn Collective,
    pub slots: &'a Range<u32>,
    pub profiler: &'a mut Profiler,
    pub network_watch: &'a mut NetworkWatch,
    pub workspace: &'a mut Workspace,
    pub replica: &'a mut Replica,
}
