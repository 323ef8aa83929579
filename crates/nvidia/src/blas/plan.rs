//! cuBLASLt's descriptors and algorithm for one kind of product.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;

use anyhow::Result;
use coord_job::Precision;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::{self as Attribute, *};
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::{self as LayoutAttribute, *};
use cudarc::cublaslt::sys::cudaDataType_t::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
use cudarc::cublaslt::sys::{self, cublasComputeType_t, cublasLtEpilogue_t, cublasStatus_t};

use super::faults::Extent;
use super::kind::{Kind, Layout, WIDEST_ALIGNMENT, extent, matrices};
use super::{Blas, Epilogue, Owned, Product, check};
use crate::Span;

pub(super) type Algorithm = sys::cublasLtMatmulAlgo_t;

/// How many of the heuristic's choices are considered.
const CANDIDATES: usize = 8;

impl Layout {
    fn describe(self) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
        let format = match self.format {
            Precision::F32 => CUDA_R_32F,
            Precision::Bf16 => CUDA_R_16BF,
            Precision::Fp16 => CUDA_R_16F,
        };
        let [columns, rows] = self.stored.map(|n| n as u64);
        let stride = self.stride as i64;
        let mut layout = Owned(null_mut(), sys::cublasLtMatrixLayoutDestroy);
        // SAFETY: the pointer is valid for the call.
        unsafe { blas!(cublasLtMatrixLayoutCreate(&mut layout.0, format, rows, columns, stride))? };
        if self.batch.count > 1 {
            layout.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, i32::try_from(self.batch.count)?)?;
            layout.set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, self.batch.stride as i64)?;
        }
        Ok(layout)
    }
}

impl Owned<sys::cublasLtMatrixLayoutOpaque_t> {
    fn set<T: Copy>(&self, name: LayoutAttribute, value: T) -> Result<()> {
        let value = (&raw const value).cast();
        // SAFETY: the size is the value's own, and cuBLASLt checks it against the attribute's.
        unsafe { blas!(cublasLtMatrixLayoutSetAttribute(self.0, name, value, size_of::<T>())) }
    }
}

pub(super) struct Plan {
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    /// With the workspace, and without it, which rules out splitting a sum.
    preferences: [Owned<sys::cublasLtMatmulPreferenceOpaque_t>; 2],
    /// That of the layouts as they are now.
    extent: Extent,
    /// What the heuristic offers for the rounded shape.
    pub(super) candidates: Vec<Algorithm>,
    algorithm: Option<Algorithm>,
    /// The last count of tokens, and the algorithm that multiplies it.
    fitted: Option<(usize, Option<Algorithm>)>,
}

impl Plan {
    pub(super) fn new(blas: &Blas, kind: Kind, epilogue: Option<Epilogue>) -> Result<Self> {
        let [a, b, c] = kind.layouts;
        let mut operation = Owned(null_mut(), sys::cublasLtMatmulDescDestroy);
        // Not its FAST_TF32 form, which would round the factors of an `f32` job.
        let compute = cublasComputeType_t::CUBLAS_COMPUTE_32F;
        // SAFETY: the pointer is valid for the call.
        unsafe { blas!(cublasLtMatmulDescCreate(&mut operation.0, compute, CUDA_R_32F))? };
        let mut plan = Self {
            operation,
            layouts: [a.describe()?, b.describe()?, c.describe()?],
            preferences: [
                preference(kind.layouts, Blas::WORKSPACE_BYTES)?,
                preference(kind.layouts, 0)?,
            ],
            extent: extent(kind.layouts),
            candidates: Vec::new(),
            algorithm: None,
            fitted: None,
        };
        // CUBLAS_OP_N is 0 and CUBLAS_OP_T is 1.
        plan.set(CUBLASLT_MATMUL_DESC_TRANSA, i32::from(a.transposed))?;
        plan.set(CUBLASLT_MATMUL_DESC_TRANSB, i32::from(b.transposed))?;
        let name = match epilogue {
            None => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_DEFAULT,
            Some(Epilogue::Bias(_)) => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS,
            Some(Epilogue::Gelu { .. }) => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
            Some(Epilogue::Dgelu { .. }) => cublasLtEpilogue_t::CUBLASLT_EPILOGUE_DGELU,
        };
        plan.set(CUBLASLT_MATMUL_DESC_EPILOGUE, name as u32)?;
        if epilogue.and_then(Epilogue::argument).is_some() {
            plan.set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, c.stride as i64)?;
        }
        plan.candidates = plan.ask(blas, epilogue)?;
        plan.prefer(plan.candidates.first().copied());
        Ok(plan)
    }

    /// It is taken for every count of tokens that it serves.
    pub(super) fn prefer(&mut self, algorithm: Option<Algorithm>) {
        self.algorithm = algorithm;
        self.fitted = None;
    }

    /// Queues the product, unless cuBLASLt has no algorithm for it.
    pub(super) fn run(&mut self, blas: &Blas, product: &Product) -> Result<bool> {
        let Some(algorithm) = self.fit(blas, product)? else { return Ok(false) };
        if self.queue(blas, product, &algorithm)? {
            return Ok(true);
        }
        // The check of an algorithm is documented to miss some of the reasons for a refusal.
        let Some(exact) = self.choose(blas, product)? else { return Ok(false) };
        self.queue(blas, product, &exact)
    }

    fn queue(&self, blas: &Blas, product: &Product, algorithm: &Algorithm) -> Result<bool> {
        self.point_at(product.epilogue, Span::address)?;
        let pointer = |span: Span| span.address() as *mut c_void;
        let [a, b, c] = matrices(product).map(|matrix| pointer(matrix.span()));
        let [of_a, of_b, of_c] = self.layouts.each_ref().map(|layout| layout.0);
        let alpha = 1.0_f32;
        let beta = f32::from(product.add);
        let workspace = blas.workspace.span();
        // SAFETY: the objects are alive, the scalars are read during the call, and each layout
        // covers exactly its span.
        let status = unsafe {
            sys::cublasLtMatmul(
                blas.handle.0,
                self.operation.0,
                (&raw const alpha).cast(),
                a,
                of_a,
                b,
                of_b,
                (&raw const beta).cast(),
                c,
                of_c,
                c,
                of_c,
                algorithm,
                pointer(workspace),
                workspace.bytes(),
                blas.stream.bind()?.cast(),
            )
        };
        is_supported("cublasLtMatmul", status)
    }

    /// Gives the layouts the product's own rows, and finds an algorithm that takes those.
    fn fit(&mut self, blas: &Blas, product: &Product) -> Result<Option<Algorithm>> {
        let tokens = product.left.stored[0];
        if let Some((_, algorithm)) = self.fitted.filter(|(last, _)| *last == tokens) {
            return Ok(algorithm);
        }
        self.fitted = None;
        self.extent = extent(matrices(product).map(Layout::of));
        for (layout, matrix) in self.layouts.iter().zip(matrices(product)) {
            layout.set(CUBLASLT_MATRIX_LAYOUT_COLS, matrix.stored[0] as u64)?;
        }
        let algorithm = match self.algorithm {
            Some(algorithm)
                if self.accepts(blas, &algorithm) && self.extent.is_safe_with(&algorithm)? =>
            {
                Some(algorithm)
            }
            _ => self.choose(blas, product)?,
        };
        Ok(self.fitted.insert((tokens, algorithm)).1)
    }

    fn accepts(&self, blas: &Blas, algorithm: &Algorithm) -> bool {
        let [a, b, c] = self.layouts.each_ref().map(|layout| layout.0);
        let handle = blas.handle.0;
        let operation = self.operation.0;
        // SAFETY: zeros are a valid result, and the objects are alive.
        unsafe {
            let mut result: sys::cublasLtMatmulHeuristicResult_t = std::mem::zeroed();
            blas!(cublasLtMatmulAlgoCheck(handle, operation, a, b, c, c, algorithm, &mut result))
                .is_ok_and(|()| result.workspaceSize <= Blas::WORKSPACE_BYTES)
        }
    }

    fn choose(&self, blas: &Blas, product: &Product) -> Result<Option<Algorithm>> {
        Ok(self.ask(blas, product.epilogue)?.first().copied())
    }

    /// The heuristic's choices that have no known fault, the likeliest first.
    fn ask(&self, blas: &Blas, epilogue: Option<Epilogue>) -> Result<Vec<Algorithm>> {
        // The heuristic takes these pointers' alignment from their values, and follows neither. It
        // is shown that of the kind, so that its offers do not depend on which buffer came first.
        self.point_at(epilogue, |span| span.address() | u64::from(WIDEST_ALIGNMENT))?;
        let mut safe = Vec::new();
        let [a, b, c] = self.layouts.each_ref().map(|layout| layout.0);
        let handle = blas.handle.0;
        let operation = self.operation.0;
        for &Owned(wishes, _) in &self.preferences {
            // SAFETY: zeros are valid results.
            let mut results: [sys::cublasLtMatmulHeuristicResult_t; CANDIDATES] =
                unsafe { std::mem::zeroed() };
            let wanted = CANDIDATES as i32;
            let first = results.as_mut_ptr();
            let mut found = 0;
            // SAFETY: the objects are alive, and `results` holds as many as are wanted.
            let status = unsafe {
                sys::cublasLtMatmulAlgoGetHeuristic(
                    handle, operation, a, b, c, c, wishes, wanted, first, &mut found,
                )
            };
            if !is_supported("cublasLtMatmulAlgoGetHeuristic", status)? {
                break;
            }
            for result in results.iter().take(found as usize) {
                if self.extent.is_safe_with(&result.algo)? {
                    safe.push(result.algo);
                }
            }
            if !safe.is_empty() {
                break;
            }
        }
        Ok(safe)
    }

    fn point_at(&self, epilogue: Option<Epilogue>, address: fn(Span) -> u64) -> Result<()> {
        if let Some(bias) = epilogue.and_then(Epilogue::bias) {
            self.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, address(bias))?;
        }
        let Some(argument) = epilogue.and_then(Epilogue::argument) else { return Ok(()) };
        self.set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, address(argument))
    }

    fn set<T: Copy>(&self, name: Attribute, value: T) -> Result<()> {
        let value = (&raw const value).cast();
        let size = size_of::<T>();
        // SAFETY: the size is the value's own, and cuBLASLt checks it against the attribute's.
        unsafe { blas!(cublasLtMatmulDescSetAttribute(self.operation.0, name, value, size)) }
    }
}

fn is_supported(call: &str, status: cublasStatus_t) -> Result<bool> {
    match status {
        cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED => Ok(false),
        _ => check(call, status).map(|()| true),
    }
}

fn preference(
    [a, b, c]: [Layout; 3],
    workspace_bytes: usize,
) -> Result<Owned<sys::cublasLtMatmulPreferenceOpaque_t>> {
    let mut preference = Owned(null_mut(), sys::cublasLtMatmulPreferenceDestroy);
    // SAFETY: the pointer is valid for the call.
    unsafe { blas!(cublasLtMatmulPreferenceCreate(&mut preference.0))? };
    let set = |name, value: &[u8]| {
        let size = value.len();
        let value = value.as_ptr().cast();
        // SAFETY: the size is the value's own, and cuBLASLt checks it against the attribute's.
        unsafe { blas!(cublasLtMatmulPreferenceSetAttribute(preference.0, name, value, size)) }
    };
    set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &(workspace_bytes as u64).to_ne_bytes())?;
    // A split sum is finished by a second kernel, in `f32` and in a fixed order.
    let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &scheme.to_ne_bytes())?;
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &a.alignment.to_ne_bytes())?;
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &b.alignment.to_ne_bytes())?;
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &c.alignment.to_ne_bytes())?;
    set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &c.alignment.to_ne_bytes())?;
    Ok(preference)
}
