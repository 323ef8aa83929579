//! The shape checks that every backend makes before it touches memory. Where an operation's
//! buffers decide its row count, the check returns it.

use anyhow::{Result, ensure};

use crate::ops::{
    AddNorm, AddNormBackward, Attention, AttentionBackward, Classify, GatherRows, Linear,
    LinearBackward, LinearShape, PositionBias, ScatterAddRows,
};
use crate::{Buffer, Dropout};

/// An operation's name, for its errors.
struct Check(&'static str);

impl Check {
    fn shape(&self, name: &str, buffer: &Buffer, shape: &[usize]) -> Result<()> {
        let expected = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size));
        let (operation, found) = (self.0, buffer.len());
        ensure!(expected == Some(found), "{operation}: {name} has {found} elements, not {shape:?}");
        Ok(())
    }

    fn optional(&self, name: &str, buffer: Option<&Buffer>, shape: &[usize]) -> Result<()> {
        buffer.map_or(Ok(()), |buffer| self.shape(name, buffer, shape))
    }

    /// Checks the gradient of a parameter that may be absent.
    fn grad_of(&self, name: &str, value: Option<&Buffer>, grad: Option<&Buffer>) -> Result<()> {
        ensure!(value.is_some() == grad.is_some(), "{}: {name} must go with its parameter", self.0);
        self.optional(name, grad, &[value.map_or(0, Buffer::len)])
    }

    fn rows(&self, name: &str, buffer: &Buffer, width: usize) -> Result<usize> {
        let (operation, found) = (self.0, buffer.len());
        ensure!(
            width > 0 && found.is_multiple_of(width),
            "{operation}: {name} has {found} elements, which are not whole rows of {width}"
        );
        Ok(found / width)
    }

    fn dropout(&self, dropout: Option<Dropout<'_>>, rows: usize) -> Result<()> {
        let Some(Dropout { rate, origins, .. }) = dropout else { return Ok(()) };
        ensure!(rate > 0.0 && rate < 1.0, "{}: dropout rate {rate} is not between 0 and 1", self.0);
        self.shape("origins", origins, &[rows, 2])
    }

    fn layer(&self, shape: LinearShape, input: &Buffer, weight: &Buffer) -> Result<()> {
        ensure!(shape.inputs > 0 && shape.outputs > 0, "{}: {shape:?} has no columns", self.0);
        self.shape("input", input, &[shape.rows, shape.inputs])?;
        self.shape("weight", weight, &[shape.outputs, shape.inputs])
    }
}

impl Buffer {
    /// Checks that an upload or download of `bytes` bytes covers exactly this buffer.
    pub fn validate_copy(&self, bytes: usize) -> Result<()> {
        let len = self.len();
        ensure!(bytes == self.bytes(), "cannot copy {bytes} bytes as {len} elements");
        Ok(())
    }
}

impl Dropout<'_> {
    /// Checks the arguments of [`Backend::dropout`](crate::Backend::dropout).
    pub fn validate(&self, values: &Buffer, width: usize) -> Result<usize> {
        let check = Check("dropout");
        let rows = check.rows("values", values, width)?;
        check.dropout(Some(*self), rows)?;
        Ok(rows)
    }
}

impl GatherRows<'_> {
    pub fn validate(&self) -> Result<usize> {
        let (check, rows) = (Check("gather_rows"), self.indices.len());
        check.rows("table", self.table, self.width)?;
        check.shape("output", self.output, &[rows, self.width])?;
        Ok(rows)
    }
}

impl ScatterAddRows<'_> {
    pub fn validate(&self) -> Result<usize> {
        let (check, rows) = (Check("scatter_add_rows"), self.indices.len());
        check.rows("table", self.table, self.width)?;
        check.shape("input", self.input, &[rows, self.width])?;
        Ok(rows)
    }
}

impl Linear<'_> {
    pub fn validate(&self) -> Result<()> {
        let (check, LinearShape { rows, outputs, .. }) = (Check("linear"), self.shape);
        check.layer(self.shape, self.input, self.weight)?;
        check.shape("bias", self.bias, &[outputs])?;
        if let Some((_, argument)) = self.activation {
            check.shape("the activation's argument", argument, &[rows, outputs])?;
        }
        check.shape("output", self.output, &[rows, outputs])
    }
}

impl LinearBackward<'_> {
    pub fn validate(&self) -> Result<()> {
        let (check, LinearShape { rows, inputs, outputs }) = (Check("linear_backward"), self.shape);
        check.layer(self.shape, self.input, self.weight)?;
        if let Some((_, argument)) = self.activation {
            check.shape("the activation's argument", argument, &[rows, outputs])?;
        }
        check.shape("output_grad", self.output_grad, &[rows, outputs])?;
        check.shape("input_grad", self.input_grad, &[rows, inputs])?;
        check.shape("weight_grad", self.weight_grad, &[outputs, inputs])?;
        check.shape("bias_grad", self.bias_grad, &[outputs])
    }
}

impl AddNorm<'_> {
    pub fn validate(&self) -> Result<usize> {
        let (check, width) = (Check("add_norm"), self.width);
        let rows = check.rows("input", self.input, width)?;
        check.dropout(self.dropout, rows)?;
        check.optional("residual", self.residual, &[rows, width])?;
        check.optional("sum", self.sum, &[rows, width])?;
        check.shape("gain", self.gain, &[width])?;
        check.shape("bias", self.bias, &[width])?;
        check.shape("inverse_deviation", self.inverse_deviation, &[rows])?;
        check.shape("output", self.output, &[rows, width])?;
        Ok(rows)
    }
}

impl AddNormBackward<'_> {
    pub fn validate(&self) -> Result<usize> {
        let (check, width) = (Check("add_norm_backward"), self.width);
        let rows = check.rows("normalised", self.normalised, width)?;
        check.dropout(self.dropout, rows)?;
        check.shape("inverse_deviation", self.inverse_deviation, &[rows])?;
        check.shape("gain", self.gain, &[width])?;
        check.shape("grad", self.grad, &[rows, width])?;
        check.optional("sum_grad", self.sum_grad, &[rows, width])?;
        check.shape("input_grad", self.input_grad, &[rows, width])?;
        check.shape("gain_grad", self.gain_grad, &[width])?;
        check.shape("bias_grad", self.bias_grad, &[width])?;
        Ok(rows)
    }
}

impl Attention<'_> {
    pub fn validate(&self) -> Result<usize> {
        let (check, starts) = (Check("attention"), self.sequences.starts);
        let Self { heads, head_size, .. } = *self;
        ensure!(heads > 0 && head_size > 0, "attention: {heads} heads of size {head_size}");
        ensure!(
            starts.first() == Some(&0) && starts.is_sorted_by(|start, next| start < next),
            "attention: the starts of the sequences do not rise from 0: {starts:?}"
        );
        let rows = starts[starts.len() - 1] as usize;
        check.shape("device_starts", self.sequences.device_starts, &[starts.len()])?;
        if let Some(PositionBias { table, buckets }) = self.position_bias {
            let (count, entries) = (check.rows("the position bias", table, heads)?, buckets.len());
            ensure!(
                (1..=PositionBias::MAX_BUCKETS).contains(&count) && entries % 2 == 1,
                "attention: a position bias of {count} buckets for {entries} distances"
            );
        }
        check.shape("qkv", self.qkv, &[rows, 3, heads, head_size])?;
        check.dropout(self.dropout, rows)?;
        check.shape("log_sum_exp", self.log_sum_exp, &[heads, rows])?;
        check.shape("output", self.output, &[rows, heads, head_size])?;
        Ok(rows)
    }
}

impl AttentionBackward<'_> {
    pub fn validate(&self) -> Result<usize> {
        let (check, rows) = (Check("attention_backward"), self.forward.validate()?);
        let Attention { heads, head_size, .. } = self.forward;
        check.shape("output_grad", self.output_grad, &[rows, heads, head_size])?;
        let table = self.forward.position_bias.map(|bias| bias.table);
        check.grad_of("position_bias_grad", table, self.position_bias_grad)?;
        check.shape("qkv_grad", self.qkv_grad, &[rows, 3, heads, head_size])?;
        Ok(rows)
    }
}

impl Classify<'_> {
    pub fn validate(&self) -> Result<()> {
        let (check, LinearShape { rows, inputs, outputs }) = (Check("classify"), self.shape);
        check.layer(self.shape, self.input, self.weight)?;
        check.optional("bias", self.bias, &[outputs])?;
        check.shape("labels", self.labels, &[rows])?;
        check.shape("row_weights", self.row_weights, &[rows])?;
        check.shape("totals", self.totals, &[2])?;
        let Some(grads) = self.grads else { return Ok(()) };
        check.shape("input_grad", grads.input_grad, &[rows, inputs])?;
        check.shape("weight_grad", grads.weight_grad, &[outputs, inputs])?;
        check.grad_of("bias_grad", self.bias, grads.bias_grad)
    }
}

/// Checks indices or labels that lie in host memory.
pub fn all_below(what: &str, indices: &[u32], count: usize) -> Result<()> {
    for (row, &index) in indices.iter().enumerate() {
        ensure!((index as usize) < count, "{what} {index} of row {row} is not below {count}");
    }
    Ok(())
}
