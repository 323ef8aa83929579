//! The [`Backend`] trait, its operations, and the suite that holds a backend to them.

mod buffer;
pub mod case;
pub mod conformance;
mod dropout;
mod host;
mod limits;
pub mod ops;
pub mod pages;
pub mod reference;

use std::any::Any;
use std::cell::Cell;
use std::ops::Range;

use anyhow::{Result, ensure};
use coord_job::{Algorithms, Precision};

pub use buffer::{Buffer, Element, Storage};
pub use conformance::layers::LayerShape;
pub use dropout::{Dropout, RowMask};
pub use host::{HostRead, HostStorage, HostWrite};
pub use limits::Limits;
use ops::{ApplyDropout, Narrow, Op, SumOfSquares, Summary, Zero};

/// An operation whose arguments have passed its checks. Only [`Backend::run`] makes one.
pub struct Checked<'a>(Op<'a>);

impl<'a> Checked<'a> {
    pub fn op(self) -> Op<'a> {
        self.0
    }
}

/// The [`Backend`]'s methods of the same names, for a collective that holds no backend. They keep
/// their place among the backend's own calls.
pub trait Transfers: Send {
    fn upload(&mut self, from: &[u8], to: &Buffer) -> Result<()>;

    fn download(&mut self, from: &Buffer, to: &mut [u8]) -> Result<()>;

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Declares `backend.linear(Linear { … })` and its like.
macro_rules! methods {
    ($($file:ident: $($op:ident $(as $method:ident)?),+;)*) => {$($($(
        fn $method(&mut self, op: ops::$op<'_>) -> Result<()> {
            self.run(Op::$op(op))
        }
    )?)+)*};
}

/// A device that runs a model's operations, in the order in which they are called.
///
/// A call may return before its work is done; those that hand a value to the host wait. The same
/// calls on the same hardware give the same bits. An operation with no rows does nothing.
/// Buffers may start at any element, though a model starts every matrix on 16 bytes.
///
/// The default methods suit a backend whose buffers lie in host memory.
pub trait Backend: Any + Send {
    /// For people: the card's name, or the instruction set and thread count.
    fn description(&self) -> String;

    /// The format in which matrices are multiplied.
    fn precision(&self) -> Precision {
        Precision::F32
    }

    /// The format in which activations are stored. See [`ops`].
    fn compute_type(&self) -> Element {
        self.precision().into()
    }

    /// Devices that agree on this give the same bits for the same matrix product.
    fn product_fingerprint(&self) -> String {
        self.description()
    }

    /// Whether one call multiplies many matrices of one shape.
    fn batches_products(&self) -> bool {
        false
    }

    /// The device's whole memory, never what happens to be free. `None` for the host.
    fn memory_bytes(&self) -> Option<u64> {
        None
    }

    /// The most elements that an operation takes in a matrix of activations.
    fn largest_activation(&self) -> usize {
        usize::MAX
    }

    /// What [`Backend::reserve`] allocates for these limits.
    fn scratch_bytes(&self, limits: &Limits) -> u64;

    /// Allocates the scratch memory for operations within `limits`, which from then on allocate
    /// nothing. It is called before the first operation, and may be called again.
    fn reserve(&mut self, limits: &Limits) -> Result<()>;

    /// The FLOP/s that its maker gives for products in this precision, if that is known.
    fn peak_flops(&self) -> Option<f64> {
        None
    }

    /// Times its library's algorithms for those of the layers' products that `known` does not cover,
    /// and returns the fastest. It does not use them yet.
    fn tune(&mut self, _layers: &[LayerShape], _known: &Algorithms) -> Result<Algorithms> {
        Ok(Algorithms::default())
    }

    /// Its products take these algorithms from now on. They may be those of other devices too.
    fn use_algorithms(&mut self, _algorithms: &Algorithms) {}

    /// Fails if it gets one of these layers wrong. It follows [`Backend::reserve`], and is for a
    /// device whose libraries choose their code by the shape.
    fn check_layers(&mut self, _layers: &[LayerShape]) -> Result<()> {
        Ok(())
    }

    /// A zeroed buffer of `len` words, which starts on 64 bytes.
    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        HostStorage::allocate(len)
    }

    /// Likewise, of any element.
    fn allocate_as(&mut self, element: Element, len: usize) -> Result<Buffer> {
        let words = len.div_ceil(size_of::<u32>() / element.bytes());
        Ok(self.allocate(words)?.cast(element).prefix(len))
    }

    /// Likewise, for a buffer that may be larger than the device can have in one piece. Each of the
    /// `matrices` lies within a piece, as the operands of products and of attention must.
    fn allocate_matrices(
        &mut self,
        element: Element,
        len: usize,
        _matrices: &[Range<usize>],
    ) -> Result<Buffer> {
        self.allocate_as(element, len)
    }

    /// Copies all the bytes of `to`, converting nothing. The caller may reuse `from` at once.
    fn upload(&mut self, from: &[u8], to: &Buffer) -> Result<()> {
        check_copy(to, from.len())?;
        bytemuck::cast_slice_mut(&mut to.host_write::<u32>()?).copy_from_slice(from);
        Ok(())
    }

    fn download(&mut self, from: &Buffer, to: &mut [u8]) -> Result<()> {
        check_copy(from, to.len())?;
        to.copy_from_slice(bytemuck::cast_slice(&from.host_read::<u32>()?));
        Ok(())
    }

    /// `None` if its buffers lie in host memory.
    fn transfers(&self) -> Result<Option<Box<dyn Transfers>>> {
        Ok(None)
    }

    /// Sets the device to work on the calls that it has been holding back, without waiting.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    /// Returns once all earlier calls have done their work.
    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    /// Does the work of an operation. Callers use the methods below, which check it first.
    fn execute(&mut self, op: Checked<'_>) -> Result<()>;

    fn run(&mut self, op: Op<'_>) -> Result<()> {
        op.check(self.compute_type())?;
        self.execute(Checked(op))
    }

    operations!(methods);

    fn zero(&mut self, buffer: &Buffer) -> Result<()> {
        self.run(Op::Zero(Zero(buffer)))
    }

    fn narrow(&mut self, from: &Buffer, to: &Buffer) -> Result<()> {
        self.run(Op::Narrow(Narrow { from, to }))
    }

    fn dropout(&mut self, values: &Buffer, width: usize, dropout: Dropout<'_>) -> Result<()> {
        self.run(Op::ApplyDropout(ApplyDropout { values, width, dropout }))
    }

    fn sum_of_squares(&mut self, values: &Buffer) -> Result<f64> {
        let sum = &Cell::new(0.0);
        self.run(Op::SumOfSquares(SumOfSquares { values, sum }))?;
        Ok(sum.get())
    }

    /// Starts the work of [`Backend::summary`], without waiting.
    fn start_summary(&mut self, _grads: &Buffer, _totals: &Buffer) -> Result<()> {
        Ok(())
    }

    /// The [`Backend::sum_of_squares`] of `grads`, and a copy of `totals`, for one wait at most.
    /// It follows [`Backend::start_summary`] of the same buffers, with no other call between.
    fn summary(&mut self, grads: &Buffer, totals: &Buffer) -> Result<Summary> {
        let mut values = vec![0.0; totals.len()];
        self.download(totals, bytemuck::cast_slice_mut(&mut values))?;
        Ok(Summary { sum_of_squares: self.sum_of_squares(grads)?, totals: values })
    }
}

/// For an upload or a download of so many `bytes`.
pub fn check_copy(buffer: &Buffer, bytes: usize) -> Result<()> {
    ensure!(bytes == buffer.bytes(), "cannot copy {bytes} bytes as {} elements", buffer.len());
    Ok(())
}
