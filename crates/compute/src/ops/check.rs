//! The parts from which an operation's checks are made.

use anyhow::{Result, ensure};

use crate::{Buffer, Dropout, HostStorage};

/// An operation's name, for its errors.
pub struct Check(pub &'static str);

impl Check {
    pub fn shape(&self, name: &str, buffer: &Buffer, shape: &[usize]) -> Result<()> {
        let expected = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size));
        let found = buffer.len();
        ensure!(expected == Some(found), "{}: {name} has {found} elements, not {shape:?}", self.0);
        Ok(())
    }

    pub fn optional(&self, name: &str, buffer: Option<&Buffer>, shape: &[usize]) -> Result<()> {
        buffer.map_or(Ok(()), |buffer| self.shape(name, buffer, shape))
    }

    /// Checks the gradient of a parameter that may be absent.
    pub fn grad_of(&self, name: &str, value: Option<&Buffer>, grad: Option<&Buffer>) -> Result<()> {
        ensure!(value.is_some() == grad.is_some(), "{}: {name} must go with its parameter", self.0);
        self.optional(name, grad, &[value.map_or(0, Buffer::len)])
    }

    pub fn rows(&self, name: &str, buffer: &Buffer, width: usize) -> Result<usize> {
        let operation = self.0;
        let found = buffer.len();
        ensure!(
            width > 0 && found.is_multiple_of(width),
            "{operation}: {name} has {found} elements, which are not whole rows of {width}"
        );
        Ok(found / width)
    }

    pub fn dropout(&self, dropout: Option<Dropout<'_>>, rows: usize) -> Result<()> {
        let Some(Dropout { rate, origins, .. }) = dropout else { return Ok(()) };
        ensure!(rate > 0.0 && rate < 1.0, "{}: dropout rate {rate} is not between 0 and 1", self.0);
        self.shape("origins", origins, &[rows, 2])
    }

    /// Checks indices that lie in host memory. On a device, the kernel that reads them does.
    pub fn indices(&self, name: &str, indices: &Buffer, count: usize) -> Result<()> {
        if indices.storage::<HostStorage>().is_none() {
            return Ok(());
        }
        for (row, &index) in indices.host_read::<u32>()?.iter().enumerate() {
            let is_valid = (index as usize) < count;
            ensure!(is_valid, "{}: {name} {index} of row {row} is not below {count}", self.0);
        }
        Ok(())
    }
}
