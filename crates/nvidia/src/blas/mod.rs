//! Matrix products through cuBLASLt. cudarc's own wrapper would turn TF32 on, and cannot sum
//! 16-bit factors into an `f32` output.
#![allow(unsafe_code)]

macro_rules! blas {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}

mod faults;
mod kind;
mod matrix;
mod plan;
mod tuning;

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Result, ensure};
use coord_job::Algorithms;
use cudarc::cublaslt::sys::{self, cublasStatus_t};

use crate::{Memory, Stream};
use kind::Kind;
pub use matrix::{Epilogue, Matrix, Product};
use plan::Plan;

/// More than a model needs, so that the table of plans never grows.
const PLANS: usize = 1024;

fn check(call: &str, status: cublasStatus_t) -> Result<()> {
    let advice = match status {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => return Ok(()),
        cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => {
            ": free the card of other programs, or lower --micro_batch_size"
        }
        _ => "",
    };
    anyhow::bail!("{call} failed with status {}{advice}", status as u32)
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
    plans: RefCell<HashMap<Kind, Plan>>,
    algorithms: Algorithms,
    workspace: Memory,
    handle: Owned<sys::cublasLtContext>,
    stream: Arc<Stream>,
}

// SAFETY: a handle belongs to its device, and a descriptor to whoever holds it; neither to a thread.
unsafe impl Send for Blas {}

impl Blas {
    /// What NVIDIA recommends for its newest cards.
    pub const WORKSPACE_BYTES: usize = 32 << 20;

    pub fn new(stream: Arc<Stream>) -> Result<Self> {
        // SAFETY: loading NVIDIA's library has no preconditions.
        let present = unsafe { sys::is_culib_present() };
        ensure!(
            present,
            "cannot load cuBLASLt: add the folder of libcublasLt.so to LD_LIBRARY_PATH"
        );
        let workspace = Memory::allocate(stream.device(), Self::WORKSPACE_BYTES / 4)?;
        let mut handle = Owned(null_mut(), sys::cublasLtDestroy);
        // SAFETY: the pointer is valid for the call, and the allocation has bound the device.
        unsafe { blas!(cublasLtCreate(&mut handle.0))? };
        Ok(Self {
            plans: RefCell::new(HashMap::with_capacity(PLANS)),
            algorithms: Algorithms::default(),
            workspace,
            handle,
            stream,
        })
    }

    /// cuBLASLt repeats its bits, and its offers, within one version, on cards of one name and size.
    pub fn fingerprint(&self) -> String {
        let device = self.stream.device();
        // SAFETY: it takes no arguments, and `new` has found the library.
        let version = unsafe { sys::cublasLtGetVersion() };
        format!("{} {} {version}", device.gpu().name, device.multiprocessors())
    }

    /// Any product that they do not cover takes the heuristic's first choice.
    pub fn use_algorithms(&mut self, algorithms: &Algorithms) {
        if self.algorithms != *algorithms {
            self.algorithms.clone_from(algorithms);
            self.plans.get_mut().clear();
        }
    }

    fn plan(&self, kind: Kind, epilogue: Option<Epilogue>) -> Result<Plan> {
        let mut plan = Plan::new(self, kind, epilogue)?;
        let choice = self.algorithms.find(kind.name(&self.fingerprint()), kind.tokens() as u64);
        if let Some(choice) = choice.filter(|_| kind.is_tunable) {
            let timed = Plan::new(self, kind.with_tokens(choice.rows as usize), epilogue)?;
            if let Some(&fastest) = timed.candidates.get(choice.candidate as usize) {
                plan.prefer(Some(fastest));
            }
        }
        Ok(plan)
    }

    /// Returns `false`, having queued nothing, if cuBLASLt has no algorithm for this product.
    pub fn multiply(&self, product: &Product) -> Result<bool> {
        let Product { left, right, output, .. } = *product;
        let [rows, depth] = left.shape();
        let [right_depth, columns] = right.shape();
        ensure!(
            depth > 0
                && depth == right_depth
                && !output.transposed
                && output.stored == [rows, columns]
                && [left.count(), right.count()] == [output.count(); 2],
            "cannot multiply {:?} by {:?} into {:?}",
            left.shape(),
            right.shape(),
            output.shape()
        );
        if output.span().is_empty() {
            return Ok(true);
        }
        self.stream.bind()?;
        let mut plans = self.plans.borrow_mut();
        let kind = Kind::of(product);
        let plan = match plans.entry(kind) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.plan(kind, product.epilogue)?),
        };
        plan.run(self, product)
    }
}
