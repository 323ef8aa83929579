//! Matrix products through cuBLASLt, in full `f32`. cudarc's own wrapper would turn TF32 on.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cudaDataType_t::CUDA_R_32F;
use cudarc::cublaslt::sys::{self, cublasComputeType_t, cublasStatus_t};

use crate::{Span, Stream};

macro_rules! blas {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}

fn check(call: &str, status: cublasStatus_t) -> Result<()> {
    let success = status == cublasStatus_t::CUBLAS_STATUS_SUCCESS;
    ensure!(success, "{call} failed with status {}", status as u32);
    Ok(())
}

/// A row-major matrix, or its transpose.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    span: Span,
    stored: [usize; 2],
    transposed: bool,
}

impl Matrix {
    pub fn new(span: Span, rows: usize, columns: usize) -> Result<Self> {
        let len = span.len();
        ensure!(len == rows * columns, "{len} elements are not a {rows} × {columns} matrix");
        Ok(Self { span, stored: [rows, columns], transposed: false })
    }

    pub fn transpose(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    pub fn span(self) -> Span {
        self.span
    }

    /// Rows and columns.
    pub fn shape(self) -> [usize; 2] {
        let [rows, columns] = self.stored;
        if self.transposed { [columns, rows] } else { [rows, columns] }
    }

    /// cuBLASLt assumes 256 bytes unless told, and a slice may start at any element.
    fn alignment(self) -> u32 {
        1 << self.span.address().trailing_zeros().min(8)
    }

    /// Read column-major, as cuBLASLt reads it, the memory holds the transpose.
    fn layout(self) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
        let [columns, rows] = self.stored.map(|extent| extent as u64);
        let mut layout = Owned(null_mut(), sys::cublasLtMatrixLayoutDestroy);
        // SAFETY: the pointer is valid for the call.
        unsafe {
            blas!(cublasLtMatrixLayoutCreate(&mut layout.0, CUDA_R_32F, rows, columns, rows as i64))
        }?;
        Ok(layout)
    }
}

/// One of cuBLASLt's objects, and the function that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> cublasStatus_t);

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: the object is ours, and the function is the one for its type.
            unsafe { self.1(self.0) };
        }
    }
}

pub struct Blas {
    handle: Owned<sys::cublasLtContext>,
    stream: Arc<Stream>,
}

// SAFETY: a handle belongs to its device, not to a thread.
unsafe impl Send for Blas {}

impl Blas {
    /// Elements of workspace that NVIDIA recommends for its newest cards.
    pub const WORKSPACE: usize = 8 << 20;

    pub fn new(stream: Arc<Stream>) -> Result<Self> {
        // SAFETY: loading NVIDIA's library has no preconditions.
        let present = unsafe { sys::is_culib_present() };
        ensure!(
            present,
            "cannot load cuBLASLt: add the folder of libcublasLt.so to LD_LIBRARY_PATH"
        );
        stream.bind()?;
        let mut handle = Owned(null_mut(), sys::cublasLtDestroy);
        // SAFETY: the pointer is valid for the call.
        unsafe { blas!(cublasLtCreate(&mut handle.0))? };
        Ok(Self { handle, stream })
    }

    /// `output = left · right`, or `output += left · right`. `workspace` starts an allocation.
    pub fn multiply(
        &self,
        [left, right]: [Matrix; 2],
        output: Matrix,
        add: bool,
        workspace: Span,
    ) -> Result<()> {
        let ([rows, depth], [right_depth, columns]) = (left.shape(), right.shape());
        let product = || format!("{:?} by {:?}", left.shape(), right.shape());
        let fits = depth == right_depth && !output.transposed && output.stored == [rows, columns];
        ensure!(fits, "cannot multiply {} into {:?}", product(), output.shape());
        if output.span.is_empty() || depth == 0 {
            return if add { Ok(()) } else { self.stream.zero(output.span) };
        }
        let stream = self.stream.bind()?.cast();
        // Column-major, the product is outputᵀ = rightᵀ · leftᵀ.
        let (a, b, c) = (right.layout()?, left.layout()?, output.layout()?);
        let operation = operation(right.transposed, left.transposed)?;
        let preference = preference([right, left, output], workspace)?;
        let (handle, alpha, beta) = (self.handle.0, 1.0_f32, f32::from(add));
        let pointer = |span: Span| span.address() as *mut std::ffi::c_void;
        // SAFETY: zeros are a valid result, the objects are alive, the scalars are read during
        // the call, and each layout covers exactly its span.
        unsafe {
            let (mut best, mut found) = (std::mem::zeroed(), 0);
            blas!(cublasLtMatmulAlgoGetHeuristic(
                handle,
                operation.0,
                a.0,
                b.0,
                c.0,
                c.0,
                preference.0,
                1,
                &mut best,
                &mut found
            ))?;
            ensure!(found > 0, "cuBLASLt has no way to multiply {}", product());
            blas!(cublasLtMatmul(
                handle,
                operation.0,
                (&raw const alpha).cast(),
                pointer(right.span),
                a.0,
                pointer(left.span),
                b.0,
                (&raw const beta).cast(),
                pointer(output.span),
                c.0,
                pointer(output.span),
                c.0,
                &best.algo,
                pointer(workspace),
                4 * workspace.len(),
                stream
            ))
        }
    }
}

fn operation(
    transpose_a: bool,
    transpose_b: bool,
) -> Result<Owned<sys::cublasLtMatmulDescOpaque_t>> {
    let mut operation = Owned(null_mut(), sys::cublasLtMatmulDescDestroy);
    let compute = cublasComputeType_t::CUBLAS_COMPUTE_32F;
    // SAFETY: the pointer is valid for the call.
    unsafe { blas!(cublasLtMatmulDescCreate(&mut operation.0, compute, CUDA_R_32F))? };
    for (name, transpose) in
        [(CUBLASLT_MATMUL_DESC_TRANSA, transpose_a), (CUBLASLT_MATMUL_DESC_TRANSB, transpose_b)]
    {
        // CUBLAS_OP_N is 0 and CUBLAS_OP_T is 1.
        let value = i32::from(transpose);
        let value = (&raw const value).cast();
        // SAFETY: the attribute is an `int32_t`.
        unsafe { blas!(cublasLtMatmulDescSetAttribute(operation.0, name, value, 4))? };
    }
    Ok(operation)
}

fn preference(
    [a, b, c]: [Matrix; 3],
    workspace: Span,
) -> Result<Owned<sys::cublasLtMatmulPreferenceOpaque_t>> {
    let mut preference = Owned(null_mut(), sys::cublasLtMatmulPreferenceDestroy);
    // SAFETY: the pointer is valid for the call.
    unsafe { blas!(cublasLtMatmulPreferenceCreate(&mut preference.0))? };
    let set = |name, value: &[u8]| {
        let (value, size) = (value.as_ptr().cast(), value.len());
        // SAFETY: the size is the value's own, and cuBLASLt checks it against the attribute's.
        unsafe { blas!(cublasLtMatmulPreferenceSetAttribute(preference.0, name, value, size)) }
    };
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &(4 * workspace.len() as u64).to_ne_bytes())?;
    // A split sum is finished by a second kernel, in a fixed order.
    let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &scheme.to_ne_bytes())?;
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &a.alignment().to_ne_bytes())?;
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &b.alignment().to_ne_bytes())?;
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &c.alignment().to_ne_bytes())?;
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &c.alignment().to_ne_bytes())?;
    Ok(preference)
}
