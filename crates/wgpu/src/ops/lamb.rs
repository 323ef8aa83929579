//! LAMB's update. The trust ratio never leaves the adapter.

use coord_compute::ops::LambUpdate;

use super::*;
use crate::squares;

impl Run for LambUpdate<'_> {
    fn run(self, gpu: &mut Gpu) -> Result<()> {
        adam::find_direction(gpu, self.adam, Some(self.corrections))?;
        let trust = squares::norm_ratio(gpu, Some(self.adam.parameters), self.adam.grads)?;
        adam::descend(gpu, self.adam, Some(&trust))
    }
}
