//! The algorithms that cuBLASLt offers for a product and then gets wrong.
#![allow(unsafe_code)]

use anyhow::Result;
use cudarc::cublaslt::sys::cublasLtMatmulAlgoConfigAttributes_t::{
    CUBLASLT_ALGO_CONFIG_ID, CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
};
use cudarc::cublaslt::sys::{self, cublasLtMatmulAlgo_t};

use super::check;

/// The terms that a split-K kernel takes at once.
const BLOCK_K: usize = 64;
/// In cuBLASLt 13.6 it fails on an `f32` matrix that spans 2³¹ elements (NVIDIA/raft PR 3098).
const ALGORITHM_WITH_32_BIT_INDICES: i32 = 68;

/// What decides whether a product meets a fault.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    /// The terms of each sum: cuBLASLt's K.
    pub(super) depth: usize,
    /// The elements that the largest matrix spans.
    pub(super) span: usize,
}

impl Extent {
    pub(super) fn is_safe_with(self, algorithm: &cublasLtMatmulAlgo_t) -> Result<bool> {
        let attribute = |name| {
            let mut value = 0_i32;
            let mut written = 0;
            let to = (&raw mut value).cast();
            // SAFETY: both attributes are an `int32_t`, and the pointers are valid for the call.
            unsafe {
                blas!(cublasLtMatmulAlgoConfigGetAttribute(algorithm, name, to, 4, &mut written))?
            };
            anyhow::Ok(value)
        };
        let id = attribute(CUBLASLT_ALGO_CONFIG_ID)?;
        let splits = attribute(CUBLASLT_ALGO_CONFIG_SPLITK_NUM)?;
        Ok(!self.loses_terms(splits) && !self.overflows(id))
    }

    /// If the whole blocks divide evenly among the splits, and fewer terms than splits are left,
    /// no split sums those terms (facebookexperimental/triton PR 2767). Only algorithm 66 is known
    /// to do so, but a later release may give its kernels another number.
    fn loses_terms(self, splits: i32) -> bool {
        let blocks = self.depth / BLOCK_K;
        let tail = self.depth % BLOCK_K;
        let splits = usize::try_from(splits).unwrap_or(1);
        tail != 0 && splits > tail && blocks.is_multiple_of(splits)
    }

    fn overflows(self, id: i32) -> bool {
        id == ALGORITHM_WITH_32_BIT_INDICES && self.span >= 1 << 31
    }
}

#[test]
fn the_products_that_were_measured_to_fail_are_avoided_and_their_neighbours_are_not() {
    let loses = |depth, splits| Extent { depth, span: 0 }.loses_terms(splits);
    assert!(loses(8648, 9) && loses(11_528, 9) && loses(57_608, 45) && loses(57_632, 45));
    assert!(!loses(8648, 1) && !loses(57_664, 45) && !loses(57_616, 9));
    let overflows = |span, id| Extent { depth: 2, span }.overflows(id);
    assert!(overflows(134_217_728 * 16, 68));
    assert!(!overflows(134_217_727 * 16, 68) && !overflows(134_217_728 * 16, 13));
}
