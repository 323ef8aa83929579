//! Views of parts of matrices. Mutable ones can be cut into tiles for different threads.
#![allow(unsafe_code)]

use std::iter::from_fn;
use std::marker::PhantomData;
use std::ops::Range;

/// One of the two strides is always 1.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    /// From the first element on.
    pub data: &'a [f32],
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

impl<'a> Matrix<'a> {
    #[inline]
    pub fn new(data: &'a [f32], columns: usize) -> Self {
        Self { data, rows: data.len() / columns, columns, row_stride: columns, column_stride: 1 }
    }

    #[inline]
    pub fn transposed(self) -> Self {
        Self {
            data: self.data,
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
        }
    }

    #[inline]
    pub fn slice_rows(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        Self { data: &self.data[rows.start * self.row_stride..], rows: rows.len(), ..self }
    }

    #[inline]
    pub fn slice_columns(self, columns: Range<usize>) -> Self {
        self.transposed().slice_rows(columns).transposed()
    }

    /// Not for a transposed matrix, whose rows are not contiguous.
    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [f32] {
        &self.data[row * self.row_stride..][..self.columns]
    }
}

/// Has sole use of `columns` elements in each of `rows` rows, but not of the gaps between them.
pub struct MatrixMut<'a> {
    first: *mut f32,
    rows: usize,
    columns: usize,
    stride: usize,
    /// The row and column of the first element in the matrix that this was cut from.
    corner: (usize, usize),
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it stands for a set of `&mut [f32]`.
unsafe impl Send for MatrixMut<'_> {}

impl<'a> MatrixMut<'a> {
    pub fn new(data: &'a mut [f32], columns: usize) -> Self {
        let first = data.as_mut_ptr();
        let rows = data.len() / columns;
        Self { first, rows, columns, stride: columns, corner: (0, 0), borrow: PhantomData }
    }

    pub fn rows(&self) -> Range<usize> {
        self.corner.0..self.corner.0 + self.rows
    }

    pub fn columns(&self) -> Range<usize> {
        self.corner.1..self.corner.1 + self.columns
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    /// The same elements for a shorter time, as a matrix whose corner is row 0 and column 0.
    pub fn reborrow(&mut self) -> MatrixMut<'_> {
        MatrixMut { corner: (0, 0), ..*self }
    }

    /// `row` counts from this view's own first row.
    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        let first = self.first.wrapping_add(row * self.stride);
        // SAFETY: the row is one of this view's, which is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(first, self.columns) }
    }

    /// Cuts off up to `count` rows from the top.
    #[inline]
    pub fn take_rows(&mut self, count: usize) -> Self {
        let taken = Self { rows: count.min(self.rows), ..*self };
        self.first = self.first.wrapping_add(taken.rows * self.stride);
        self.rows -= taken.rows;
        self.corner.0 += taken.rows;
        taken
    }

    /// Cuts off up to `count` columns from the left.
    #[inline]
    pub fn take_columns(&mut self, count: usize) -> Self {
        let taken = Self { columns: count.min(self.columns), ..*self };
        self.first = self.first.wrapping_add(taken.columns);
        self.columns -= taken.columns;
        self.corner.1 += taken.columns;
        taken
    }

    #[inline]
    pub fn row_blocks(mut self, height: usize) -> impl Iterator<Item = Self> {
        from_fn(move || (self.rows > 0).then(|| self.take_rows(height)))
    }

    #[inline]
    pub fn column_blocks(mut self, width: usize) -> impl Iterator<Item = Self> {
        from_fn(move || (self.columns > 0).then(|| self.take_columns(width)))
    }

    pub fn tiles(self, (height, width): (usize, usize)) -> impl Iterator<Item = Self> {
        self.row_blocks(height).flat_map(move |block| block.column_blocks(width))
    }
}

/// `0..len` in runs of `size`, of which the last may be shorter.
#[inline]
pub fn ranges(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// The size, a multiple of `unit`, that cuts `len` into the fewest and most even runs of at most
/// `limit`, itself a multiple of `unit`.
pub fn even_size(len: usize, limit: usize, unit: usize) -> usize {
    let len = len.max(1);
    len.div_ceil(len.div_ceil(limit)).next_multiple_of(unit)
}
