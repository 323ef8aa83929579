//! Attention in plain scalar code, one query at a time.

use std::ops::Range;

use crate::ops::position_bias::Bias;
use crate::ops::rotary::rotate;
use crate::ops::scalar::{add_column_sums, add_scaled, dot, log_sum_exp, mask, read, row, write};
use crate::ops::*;

pub fn forward(op: Attention<'_>) -> Result<()> {
    prepare(op)?;
    let rows = op.sequences.rows();
    let qkv = read(op.qkv)?;
    let bias = op.position_bias.map(Bias::read).transpose()?;
    let mut totals = vec![0.0; op.heads * rows];
    let mut output = vec![0.0; op.output.len()];
    for query in queries(op) {
        let scores = query.scores(&qkv, bias.as_ref());
        let mask = query.mask()?;
        let total = log_sum_exp(&scores);
        totals[query.head * rows + query.row] = total;
        for (i, row) in query.key_rows.clone().enumerate() {
            let weight = (scores[i] - total).exp() * mask[i];
            add_scaled(&mut output[query.output()], weight, &qkv[query.value(row)]);
        }
    }
    write(op.log_sum_exp, Store::Overwrite, &totals)?;
    write(op.output, Store::Overwrite, &output)
}

pub fn backward(op: AttentionBackward<'_>) -> Result<()> {
    let rows = op.forward.sequences.rows();
    let qkv = read(op.forward.qkv)?;
    let output_grad = read(op.output_grad)?;
    let totals = read(op.forward.log_sum_exp)?;
    let output = read(op.forward.output)?;
    let mut grad = vec![0.0; qkv.len()];
    let bias = op.forward.position_bias.map(Bias::read).transpose()?;
    let mut bias_grad = vec![0.0; bias.as_ref().map_or(0, |bias| bias.table.len())];
    for query in queries(op.forward) {
        let scores = query.scores(&qkv, bias.as_ref());
        let mask = query.mask()?;
        let output_grad = &output_grad[query.output()];
        // Equal to the mean of the probabilities' gradients, weighted by the probabilities.
        let mean_grad = dot(output_grad, &output[query.output()]);
        for (i, row) in query.key_rows.clone().enumerate() {
            let probability = (scores[i] - totals[query.head * rows + query.row]).exp();
            let probability_grad = mask[i] * dot(output_grad, &qkv[query.value(row)]);
            let score_grad = probability * (probability_grad - mean_grad);
            if let Some(bias) = &bias {
                bias_grad[query.bias_index(bias, row)] += score_grad;
            }
            let product_grad = score_grad * query.scale();
            add_scaled(&mut grad[query.value(row)], probability * mask[i], output_grad);
            add_scaled(&mut grad[query.own()], product_grad, &qkv[query.key(row)]);
            add_scaled(&mut grad[query.key(row)], product_grad, &qkv[query.own()]);
        }
    }
    if let Some(table_grad) = op.position_bias_grad {
        write(table_grad, Store::Add, &bias_grad)?;
    }
    prepare_backward(op, &mut grad)?;
    add_column_sums(&grad, op.qkv_bias_grad)?;
    write(op.qkv_grad, Store::Overwrite, &grad)
}

/// Each head of a query or a key in `qkv`, with its row, and which of the two gains it takes.
fn queries_and_keys<'a>(
    op: Attention<'a>,
    qkv: &'a mut [f64],
) -> impl Iterator<Item = (usize, usize, &'a mut [f64])> {
    qkv.chunks_mut(op.qkv_width()).enumerate().flat_map(move |(row, heads)| {
        let heads = heads.chunks_mut(op.head_size).take(op.heads + op.key_value_heads);
        heads.enumerate().map(move |(index, head)| (row, usize::from(index >= op.heads), head))
    })
}

/// Normalises and rotates the queries and the keys.
fn prepare(op: Attention<'_>) -> Result<()> {
    let mut qkv = read(op.qkv)?;
    if let Some(norm) = op.qk_norm {
        let gains = read(norm.gains)?;
        let mut normalised = Vec::new();
        let mut inverse_deviations = Vec::new();
        for (_, gain, head) in queries_and_keys(op, &mut qkv) {
            inverse_deviations.push(NormKind::Rms.normalise(head, norm.epsilon));
            normalised.extend_from_slice(head);
            let gain = row(&gains, op.head_size, gain);
            head.iter_mut().zip(gain).for_each(|(value, gain)| *value *= gain);
        }
        write(norm.normalised, Store::Overwrite, &normalised)?;
        write(norm.inverse_deviation, Store::Overwrite, &inverse_deviations)?;
    }
    if let Some(table) = op.rotary.map(read).transpose()? {
        for (r, _, head) in queries_and_keys(op, &mut qkv) {
            rotate(head, row(&table, op.head_size, r), 1.0);
        }
    }
    write(op.qkv, Store::Overwrite, &qkv)
}

fn prepare_backward(op: AttentionBackward<'_>, grad: &mut [f64]) -> Result<()> {
    let size = op.forward.head_size;
    if let Some(table) = op.forward.rotary.map(read).transpose()? {
        for (r, _, head) in queries_and_keys(op.forward, grad) {
            rotate(head, row(&table, size, r), -1.0);
        }
    }
    let Some((norm, gains_grad)) = op.forward.qk_norm.zip(op.qk_gains_grad) else { return Ok(()) };
    let gains = read(norm.gains)?;
    let normalised = read(norm.normalised)?;
    let inverse_deviations = read(norm.inverse_deviation)?;
    let mut sums = vec![0.0; 2 * size];
    for (index, (_, gain, head)) in queries_and_keys(op.forward, grad).enumerate() {
        let saved = (row(&normalised, size, index), inverse_deviations[index]);
        NormKind::Rms.propagate(head, saved, row(&gains, size, gain), &mut sums[gain * size..]);
    }
    write(gains_grad, Store::Add, &sums)
}

/// One head of one row, and the rows that it attends to.
struct Query<'a> {
    op: Attention<'a>,
    row: usize,
    head: usize,
    /// The first row of its sequence.
    start: usize,
    key_rows: Range<usize>,
}

fn queries(op: Attention<'_>) -> Vec<Query<'_>> {
    let mut queries = Vec::new();
    for bounds in op.sequences.starts.windows(2) {
        let [start, end] = [bounds[0] as usize, bounds[1] as usize];
        for row in start..end {
            let keys = op.visible(row - start, end - start);
            let key_rows = start + keys.start..start + keys.end;
            let query = |head| Query { op, row, head, start, key_rows: key_rows.clone() };
            queries.extend((0..op.heads).map(query));
        }
    }
    queries
}

impl Query<'_> {
    /// Where a head lies in `qkv`. The heads of queries, keys and values are counted on.
    fn head_at(&self, row: usize, head: usize) -> Range<usize> {
        let start = row * self.op.qkv_width() + head * self.op.head_size;
        start..start + self.op.head_size
    }

    fn own(&self) -> Range<usize> {
        self.head_at(self.row, self.head)
    }

    fn key_head(&self) -> usize {
        self.op.heads + self.head / (self.op.heads / self.op.key_value_heads)
    }

    fn key(&self, row: usize) -> Range<usize> {
        self.head_at(row, self.key_head())
    }

    fn value(&self, row: usize) -> Range<usize> {
        self.head_at(row, self.key_head() + self.op.key_value_heads)
    }

    fn output(&self) -> Range<usize> {
        let start = (self.row * self.op.heads + self.head) * self.op.head_size;
        start..start + self.op.head_size
    }

    fn scale(&self) -> f64 {
        1.0 / (self.op.head_size as f64).sqrt()
    }

    fn scores(&self, qkv: &[f64], bias: Option<&Bias>) -> Vec<f64> {
        let bias = |row| bias.map_or(0.0, |bias| bias.table[self.bias_index(bias, row)]);
        let score = |row| dot(&qkv[self.own()], &qkv[self.key(row)]) * self.scale() + bias(row);
        self.key_rows.clone().map(score).collect()
    }

    fn bias_index(&self, bias: &Bias, key_row: usize) -> usize {
        bias.bucket(self.row, key_row) * self.op.heads + self.head
    }

    /// For the keys that it sees.
    fn mask(&self) -> Result<Vec<f64>> {
        let mut mask = mask(self.op.dropout, self.row, self.head, self.key_rows.end - self.start)?;
        Ok(mask.split_off(self.key_rows.start - self.start))
    }
}
