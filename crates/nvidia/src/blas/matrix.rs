//! What a matrix product is made of.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::Span;

/// A row-major matrix, or its transpose. It may stand for a batch of such matrices.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub(super) span: Span,
    pub(super) stored: [usize; 2],
    pub(super) stride: usize,
    pub(super) transposed: bool,
    pub(super) batch: Batch,
}

/// Matrices of one shape, which a product multiplies each with its like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Batch {
    pub count: usize,
    /// Elements from one matrix to the next.
    pub stride: usize,
}

impl Batch {
    pub const ONE: Self = Self { count: 1, stride: 0 };
}

impl Matrix {
    pub fn new(span: Span, rows: usize, columns: usize) -> Result<Self> {
        let len = span.len();
        ensure!(len == rows * columns, "{len} elements are not a {rows} × {columns} matrix");
        Ok(Self {
            span,
            stored: [rows, columns],
            stride: columns,
            transposed: false,
            batch: Batch::ONE,
        })
    }

    /// One matrix at the start of each of `count` equal parts of `span`. They must be multiples of
    /// 16 bytes, so that all are aligned as the first is.
    pub fn batch(span: Span, count: usize, [rows, columns]: [usize; 2]) -> Result<Self> {
        let first = Self::new(span.slice(0..rows * columns)?, rows, columns)?;
        if count == 1 {
            return Ok(first);
        }
        let len = span.len();
        ensure!(
            count > 0 && span.bytes().is_multiple_of(16 * count) && len / count >= rows * columns,
            "{len} elements are not {count} aligned matrices of {rows} × {columns}"
        );
        Ok(Self { span, batch: Batch { count, stride: len / count }, ..first })
    }

    /// The matrices in its batch.
    pub fn count(self) -> usize {
        self.batch.count
    }

    /// One matrix of its batch.
    pub fn nth(self, index: usize) -> Result<Self> {
        ensure!(index < self.count(), "a batch of {} has no matrix {index}", self.count());
        let span = self.span.slice(index * self.batch.stride..self.span.len())?;
        Self { span, batch: Batch::ONE, ..self }.rows(0..self.stored[0])
    }

    pub fn transpose(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    pub fn is_transposed(self) -> bool {
        self.transposed
    }

    /// Some of the stored rows.
    pub fn rows(self, rows: Range<usize>) -> Result<Self> {
        self.part(rows, 0..self.stored[1])
    }

    /// Some of the stored columns.
    pub fn columns(self, columns: Range<usize>) -> Result<Self> {
        self.part(0..self.stored[0], columns)
    }

    fn part(self, rows: Range<usize>, columns: Range<usize>) -> Result<Self> {
        ensure!(self.count() == 1, "a batch of matrices has no parts");
        let inside = rows.end <= self.stored[0] && columns.end <= self.stored[1];
        ensure!(inside, "{rows:?} × {columns:?} leaves a matrix of {:?}", self.stored);
        let elements = match rows.is_empty() || columns.is_empty() {
            true => 0..0,
            false => {
                rows.start * self.stride + columns.start..(rows.end - 1) * self.stride + columns.end
            }
        };
        Ok(Self { span: self.span.slice(elements)?, stored: [rows.len(), columns.len()], ..self })
    }

    /// From the first element to the last.
    pub fn span(self) -> Span {
        self.span
    }

    /// Of its own elements, without those between its rows.
    pub fn bytes(self) -> usize {
        self.count() * self.stored[0] * self.stored[1] * self.span.element_bytes()
    }

    /// Elements from one stored row to the next.
    pub fn stride(self) -> usize {
        self.stride
    }

    /// Rows and columns.
    pub fn shape(self) -> [usize; 2] {
        let [rows, columns] = self.stored;
        if self.transposed { [columns, rows] } else { [rows, columns] }
    }
}

/// What cuBLASLt does to each row of a product before it stores it. A bias has the output's format,
/// and so has an `argument`, which is laid out as the output is. GELU is the tanh form.
#[derive(Clone, Copy, Debug)]
pub enum Epilogue {
    Bias(Span),
    /// Adds the bias, leaves the sum in `argument`, and applies GELU.
    Gelu {
        bias: Span,
        argument: Span,
    },
    /// Multiplies by GELU's slope at `argument`.
    Dgelu {
        argument: Span,
    },
}

impl Epilogue {
    pub fn bias(self) -> Option<Span> {
        match self {
            Self::Bias(bias) | Self::Gelu { bias, .. } => Some(bias),
            Self::Dgelu { .. } => None,
        }
    }

    pub fn argument(self) -> Option<Span> {
        match self {
            Self::Gelu { argument, .. } | Self::Dgelu { argument } => Some(argument),
            Self::Bias(_) => None,
        }
    }
}

/// `output = left · right`, or `output += left · right`, summed in `f32`. The factors share a
/// format, which is also the output's unless that is `f32`.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    pub left: Matrix,
    pub right: Matrix,
    pub output: Matrix,
    pub add: bool,
    pub epilogue: Option<Epilogue>,
    /// Whether it may take an algorithm that was chosen by timing.
    pub is_tunable: bool,
}

impl Product {
    pub fn new(left: Matrix, right: Matrix, output: Matrix) -> Self {
        Self { left, right, output, add: false, epilogue: None, is_tunable: true }
    }

    /// The same product of other memory, which `place` gives for each of its spans.
    pub fn moved(mut self, mut place: impl FnMut(Span) -> Result<Span>) -> Result<Self> {
        let mut spans = vec![&mut self.left.span, &mut self.right.span, &mut self.output.span];
        match &mut self.epilogue {
            None => {}
            Some(Epilogue::Bias(span) | Epilogue::Dgelu { argument: span }) => spans.push(span),
            Some(Epilogue::Gelu { bias, argument }) => spans.extend([bias, argument]),
        }
        for span in spans {
            *span = place(*span)?;
        }
        Ok(self)
    }
}
