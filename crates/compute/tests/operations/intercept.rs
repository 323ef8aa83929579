//! A backend that hands each operation to a hook, which may watch it or get it wrong.

use anyhow::Result;
use coord_compute::ops::*;
use coord_compute::{Backend, Buffer, Dropout, Limits};

#[derive(Clone, Copy)]
pub enum Call<'a> {
    Zero(&'a Buffer),
    Gather(GatherRows<'a>),
    Scatter(ScatterAddRows<'a>),
    Dropout(&'a Buffer, usize, Dropout<'a>),
    Linear(Linear<'a>),
    LinearBackward(LinearBackward<'a>),
    Norm(AddNorm<'a>),
    NormBackward(AddNormBackward<'a>),
    Attention(Attention<'a>),
    AttentionBackward(AttentionBackward<'a>),
    Classify(Classify<'a>),
    SumOfSquares(&'a Buffer),
    Adam(AdamUpdate<'a>),
    Lamb(LambUpdate<'a>),
}

impl Call<'_> {
    /// Returns the sum of squares, or 0 for any other operation.
    pub fn on(self, backend: &mut dyn Backend) -> Result<f64> {
        match self {
            Self::Zero(buffer) => backend.zero(buffer),
            Self::Gather(op) => backend.gather_rows(op),
            Self::Scatter(op) => backend.scatter_add_rows(op),
            Self::Dropout(values, width, dropout) => backend.dropout(values, width, dropout),
            Self::Linear(op) => backend.linear(op),
            Self::LinearBackward(op) => backend.linear_backward(op),
            Self::Norm(op) => backend.add_norm(op),
            Self::NormBackward(op) => backend.add_norm_backward(op),
            Self::Attention(op) => backend.attention(op),
            Self::AttentionBackward(op) => backend.attention_backward(op),
            Self::Classify(op) => backend.classify(op),
            Self::SumOfSquares(values) => return backend.sum_of_squares(values),
            Self::Adam(op) => backend.adam_update(op),
            Self::Lamb(op) => backend.lamb_update(op),
        }
        .map(|()| 0.0)
    }
}

pub type Hook = fn(Call<'_>, &mut dyn Backend) -> Result<f64>;

pub struct Intercepted<B>(pub B, pub Hook);

macro_rules! intercept {
    ($($method:ident($op:ty) => $variant:ident,)*) => {$(
        fn $method(&mut self, op: $op) -> Result<()> {
            self.1(Call::$variant(op), &mut self.0).map(drop)
        }
    )*};
}

impl<B: Backend> Backend for Intercepted<B> {
    fn description(&self) -> String {
        self.0.description()
    }

    fn memory_bytes(&self) -> Option<u64> {
        self.0.memory_bytes()
    }

    fn scratch_bytes(&self, limits: &Limits) -> u64 {
        self.0.scratch_bytes(limits)
    }

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        self.0.reserve(limits)
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        self.0.allocate(len)
    }

    fn upload(&mut self, from: &[u8], to: &Buffer) -> Result<()> {
        self.0.upload(from, to)
    }

    fn download(&mut self, from: &Buffer, to: &mut [u8]) -> Result<()> {
        self.0.download(from, to)
    }

    fn dropout(&mut self, values: &Buffer, width: usize, dropout: Dropout<'_>) -> Result<()> {
        self.1(Call::Dropout(values, width, dropout), &mut self.0).map(drop)
    }

    fn sum_of_squares(&mut self, values: &Buffer) -> Result<f64> {
        self.1(Call::SumOfSquares(values), &mut self.0)
    }

    intercept! {
        zero(&Buffer) => Zero,
        gather_rows(GatherRows<'_>) => Gather,
        scatter_add_rows(ScatterAddRows<'_>) => Scatter,
        linear(Linear<'_>) => Linear,
        linear_backward(LinearBackward<'_>) => LinearBackward,
        add_norm(AddNorm<'_>) => Norm,
        add_norm_backward(AddNormBackward<'_>) => NormBackward,
        attention(Attention<'_>) => Attention,
        attention_backward(AttentionBackward<'_>) => AttentionBackward,
        classify(Classify<'_>) => Classify,
        adam_update(AdamUpdate<'_>) => Adam,
        lamb_update(LambUpdate<'_>) => Lamb,
    }
}
