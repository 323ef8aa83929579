//! Muon's update, as `torch.optim.Muon` makes it with Nesterov momentum.

use anyhow::Context;
use bytemuck::{cast_slice, cast_slice_mut};

use super::scalar::{dot, read, write};
use super::*;
use crate::case::formats::rounded;

/// `a`, `b` and `c` of the Newton-Schulz iteration.
pub const COEFFICIENTS: [f32; 3] = [3.4445, -4.7750, 2.0315];
pub const ITERATIONS: usize = 5;
pub const SMALLEST_NORM: f64 = 1e-7;

/// Muon for each of some matrices of one shape. The iteration stores its matrices in the compute
/// type; every other buffer but the working copy is `f32`. Outside the products, each step is
/// rounded on its own:
///
/// ```text
/// g = grad · grad_scale
/// m = beta · m + (1 − beta) · g
/// X = beta · m + (1 − beta) · g, over its Frobenius norm
/// five times: G = X·Xᵀ, and X = (a·I + b·G + c·G²)·X; for a tall matrix, the same with Xᵀ
/// p = p − learning_rate · (step_size · X + weight_decay · p)
/// grad = 0
/// ```
#[derive(Clone, Copy)]
pub struct MuonUpdate<'a> {
    /// Rows and columns.
    pub shape: [usize; 2],
    /// Where each matrix starts in the next four buffers, in order. What lies between is left alone.
    pub starts: &'a [usize],
    pub parameters: &'a Buffer,
    /// Receives the new parameters, rounded to the compute type. `None` where that is `f32`.
    pub working: Option<&'a Buffer>,
    pub grads: &'a Buffer,
    pub momentum: &'a Buffer,
    /// Of the compute type, with [`Self::scratch_elements`] for each matrix.
    pub scratch: &'a Buffer,
    pub grad_scale: f32,
    pub learning_rate: f32,
    pub beta: f32,
    pub step_size: f32,
    pub weight_decay: f32,
    pub products: Products,
}

/// How an update multiplies, from the fastest way to the slowest. Each may give other bits, so all
/// replicas take the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Products {
    /// Many matrices in one call, on a device that [does so](crate::Backend::batches_products).
    Batched,
    OneByOne,
    /// Gives the same bits on every device of this kind. The others do so only on devices with the
    /// same [`Backend::product_fingerprint`](crate::Backend::product_fingerprint).
    Portable,
}

/// One matrix's part of each buffer.
pub struct MuonMatrix {
    pub parameters: Buffer,
    pub working: Option<Buffer>,
    pub grads: Buffer,
    pub momentum: Buffer,
}

/// Each matrix in the scratch starts on 16 bytes, if the whole does.
const ALIGNMENT: usize = 16;

impl MuonUpdate<'_> {
    pub fn scratch_elements(shape: [usize; 2]) -> usize {
        Self::part_lens(shape).iter().sum()
    }

    fn part_lens([rows, columns]: [usize; 2]) -> [usize; 4] {
        let side = rows.min(columns);
        [rows * columns, rows * columns, side * side, side * side]
            .map(|len| len.next_multiple_of(ALIGNMENT))
    }

    /// Room for `X` twice, for `G` and for `G²`. Each holds those of all the matrices, evenly spaced.
    pub fn scratch_parts(&self) -> [Buffer; 4] {
        let mut end = 0;
        Self::part_lens(self.shape).map(|len| {
            let start = end;
            end += self.starts.len() * len;
            self.scratch.slice(start..end)
        })
    }

    pub fn matrices(&self) -> impl Iterator<Item = MuonMatrix> {
        self.starts.iter().map(|&start| {
            let part = |buffer: &Buffer| buffer.slice(start..start + self.matrix_len());
            MuonMatrix {
                parameters: part(self.parameters),
                working: self.working.map(part),
                grads: part(self.grads),
                momentum: part(self.momentum),
            }
        })
    }

    pub fn matrix_len(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    fn reference_for(&self, matrix: MuonMatrix) -> Result<()> {
        let mut direction = Vec::new();
        for (grad, m) in matrix
            .grads
            .host_write::<f32>()?
            .iter_mut()
            .zip(&mut *matrix.momentum.host_write::<f32>()?)
        {
            let share = (1.0 - self.beta) * (std::mem::take(grad) * self.grad_scale);
            *m = self.beta * *m + share;
            direction.push(f64::from(self.beta * *m + share));
        }
        let [rows, columns] = self.shape;
        let direction = match rows > columns {
            true => transpose(&orthogonalize(transpose(&direction, columns), rows), rows),
            false => orthogonalize(direction, columns),
        };
        let [rate, size, decay] =
            [self.learning_rate, self.step_size, self.weight_decay].map(f64::from);
        let parameters = read(&matrix.parameters)?.into_iter().zip(direction);
        let moved: Vec<_> = parameters.map(|(p, x)| p - rate * (size * x + decay * p)).collect();
        write(&matrix.parameters, Store::Overwrite, &moved)
    }
}

impl Operation for MuonUpdate<'_> {
    fn check(&self, compute_type: Element) -> Result<()> {
        let check = Check("muon_update");
        let len = self.matrix_len();
        let last = self.starts.last().filter(|_| len > 0);
        let whole = [last.context("muon_update: there is no matrix, or it is empty")? + len];
        let are_apart = self.starts.is_sorted_by(|start, next| start + len <= *next);
        ensure!(are_apart, "muon_update: the matrices overlap, or are out of order");
        check.shape("parameters", self.parameters, &whole)?;
        check.optional("working", self.working, &whole)?;
        check.shape("grads", self.grads, &whole)?;
        check.shape("momentum", self.momentum, &whole)?;
        let scratch = [self.starts.len(), Self::scratch_elements(self.shape)];
        check.shape("scratch", self.scratch, &scratch)?;
        ensure!(
            compute_type != Element::Word || self.working.is_none(),
            "muon_update: f32 parameters have no working copy"
        );
        Ok(())
    }

    fn reference(self) -> Result<()> {
        self.matrices().try_for_each(|matrix| self.reference_for(matrix))
    }
}

/// Brings the singular values of a matrix that is not tall near to 1.
fn orthogonalize(mut x: Vec<f64>, columns: usize) -> Vec<f64> {
    let rows = x.len() / columns;
    let [a, b, c] = COEFFICIENTS.map(f64::from);
    let norm = dot(&x, &x).sqrt().max(SMALLEST_NORM);
    x.iter_mut().for_each(|element| *element /= norm);
    for _ in 0..ITERATIONS {
        let gram = times_transpose(&x, &x, columns);
        let square = times_transpose(&gram, &gram, rows);
        let terms = gram.iter().zip(square).enumerate();
        let factor: Vec<_> = terms
            .map(|(at, (g, gg))| a * f64::from(at / rows == at % rows) + b * g + c * gg)
            .collect();
        x = times_transpose(&factor, &transpose(&x, columns), rows);
    }
    x
}

fn times_transpose(left: &[f64], right: &[f64], width: usize) -> Vec<f64> {
    let row = |left| right.chunks(width).map(move |right| dot(left, right));
    left.chunks(width).flat_map(row).collect()
}

fn transpose(matrix: &[f64], width: usize) -> Vec<f64> {
    (0..width).flat_map(|column| matrix[column..].iter().step_by(width)).copied().collect()
}

pub(super) fn cases(depth: Depth, _: Precision) -> Vec<Case> {
    use Products::{Batched, Portable};
    // The plain paths multiply one by one.
    let both_ways = |batches: &[(usize, [usize; 2], f32)]| -> Vec<_> {
        let ways = |&(count, shape, spread)| {
            [Batched, Portable].map(|it| muon_update(count, shape, spread, it))
        };
        batches.iter().flat_map(ways).collect()
    };
    match depth {
        Depth::Quick => vec![
            muon_update(1, [8, 24], 1.0, Batched),
            muon_update(3, [8, 24], 1.0, Batched),
            muon_update(2, [13, 5], 1.0, Batched),
            muon_update(2, [13, 5], 1.0, Portable),
        ],
        Depth::Full => both_ways(&[
            (1, [1, 1], 1.0),
            (3, [1, 9], 1.0),
            (2, [9, 3], 0.0),
            (3, [72, 16], 1e-3),
            (2, [3, 300], 1e3),
            (1, [67, 131], 1.0),
        ]),
        Depth::Production => both_ways(&[(3, [576, 1536], 1e-3), (1, [3072, 768], 1e-3)]),
    }
}

/// The iteration multiplies the rounding errors of its first matrices many times over. In 16 bits
/// they move a singular value by several per cent, as they do in PyTorch.
const TOLERANCE: f64 = 2e-4;
const ITERATED: Expect = Expect::Rounded(256);

/// `spread` is the size of the gradients. The gaps between the matrices differ.
fn muon_update(count: usize, shape: [usize; 2], spread: f32, products: Products) -> Case {
    let name =
        format!("muon_update matrices={count} shape={shape:?} grads={spread:?} {products:?}");
    let each = shape[0] * shape[1];
    let starts: Vec<_> = (0..count).map(|index| index * (each + 8 * index)).collect();
    let len = starts[count - 1] + each;
    let case = case(name, move |trial| {
        let working = trial.output("working", ITERATED, len)?;
        let scratch = count * MuonUpdate::scratch_elements(shape);
        let op = MuonUpdate {
            shape,
            starts: &starts,
            parameters: &trial.f32_random("parameters", ITERATED, len, 0.02)?,
            working: Some(&working).filter(|working| working.element() != Element::Word),
            grads: &trial.f32_random("grads", Expect::Exact, len, spread)?,
            momentum: &trial.f32_random("momentum", Expect::Exact, len, spread / 8.0)?,
            scratch: &trial.output("scratch", Expect::Scratch, scratch)?,
            grad_scale: 0.37,
            learning_rate: 0.3,
            beta: 0.95,
            step_size: 1.7,
            weight_decay: 2.0,
            products,
        };
        trial.backend.muon_update(op)?;
        if op.working.is_some() {
            return Ok(());
        }
        // The reference keeps no working copy, so what it would hold is rounded here.
        let mut parameters = vec![0.0; len];
        trial.backend.download(op.parameters, cast_slice_mut(&mut parameters))?;
        let parameters = rounded(trial.precision, &parameters);
        starts.iter().map(|&start| start..start + each).try_for_each(|matrix| {
            trial.backend.upload(cast_slice(&parameters[matrix.clone()]), &working.slice(matrix))
        })
    });
    Case { tolerance: TOLERANCE, ..case }
}
