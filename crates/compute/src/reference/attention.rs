//! Attention, one query at a time.

use std::ops::Range;

use anyhow::Result;

use super::{add_scaled, dot, log_sum_exp, mask, read, write};
use crate::ops::{Attention, AttentionBackward, PositionBias, Store};
use crate::validate::all_below;

const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;

/// One head of one row, and the rows that it attends to.
struct Query<'a> {
    op: Attention<'a>,
    row: usize,
    head: usize,
    sequence: Range<usize>,
}

fn queries(op: Attention<'_>) -> Vec<Query<'_>> {
    let mut queries = Vec::new();
    for bounds in op.sequences.starts.windows(2) {
        let sequence = bounds[0] as usize..bounds[1] as usize;
        for row in sequence.clone() {
            let end = if op.causal { row + 1 } else { sequence.end };
            let query = |head| Query { op, row, head, sequence: sequence.start..end };
            queries.extend((0..op.heads).map(query));
        }
    }
    queries
}

impl Query<'_> {
    /// Where this head's query, key or value of `row` lies in `qkv`.
    fn part(&self, row: usize, part: usize) -> Range<usize> {
        let start = ((row * 3 + part) * self.op.heads + self.head) * self.op.head_size;
        start..start + self.op.head_size
    }

    fn output(&self) -> Range<usize> {
        let start = (self.row * self.op.heads + self.head) * self.op.head_size;
        start..start + self.op.head_size
    }

    fn scale(&self) -> f64 {
        1.0 / (self.op.head_size as f64).sqrt()
    }

    fn scores(&self, qkv: &[f64], bias: Option<&Bias>) -> Vec<f64> {
        let query = &qkv[self.part(self.row, QUERY)];
        let bias = |row| bias.map_or(0.0, |bias| bias.table[bias.index(self, row)]);
        let score = |row| dot(query, &qkv[self.part(row, KEY)]) * self.scale() + bias(row);
        self.sequence.clone().map(score).collect()
    }

    fn mask(&self) -> Result<Vec<f64>> {
        mask(self.op.dropout, self.row, self.head, self.sequence.len())
    }
}

struct Bias {
    table: Vec<f64>,
    buckets: Vec<u32>,
}

impl Bias {
    fn of(op: Attention<'_>) -> Result<Option<Self>> {
        let Some(bias) = op.position_bias else { return Ok(None) };
        let (table, buckets) = (read(bias.table)?, bias.buckets.host_read::<u32>()?.to_vec());
        all_below("attention: bucket", &buckets, table.len() / op.heads)?;
        Ok(Some(Self { table, buckets }))
    }

    fn index(&self, query: &Query<'_>, key_row: usize) -> usize {
        let entry = PositionBias::entry(self.buckets.len() / 2, query.row, key_row);
        self.buckets[entry] as usize * query.op.heads + query.head
    }
}

pub fn forward(op: Attention<'_>) -> Result<()> {
    let rows = op.validate()?;
    let (qkv, bias) = (read(op.qkv)?, Bias::of(op)?);
    let (mut totals, mut output) = (vec![0.0; op.heads * rows], vec![0.0; op.output.len()]);
    for query in queries(op) {
        let (scores, mask) = (query.scores(&qkv, bias.as_ref()), query.mask()?);
        let total = log_sum_exp(&scores);
        totals[query.head * rows + query.row] = total;
        for (i, row) in query.sequence.clone().enumerate() {
            let weight = (scores[i] - total).exp() * mask[i];
            add_scaled(&mut output[query.output()], weight, &qkv[query.part(row, VALUE)]);
        }
    }
    write(op.log_sum_exp, Store::Overwrite, &totals)?;
    write(op.output, Store::Overwrite, &output)
}

pub fn backward(op: AttentionBackward<'_>) -> Result<()> {
    let rows = op.validate()?;
    let (qkv, output_grad) = (read(op.forward.qkv)?, read(op.output_grad)?);
    let (totals, output) = (read(op.forward.log_sum_exp)?, read(op.forward.output)?);
    let (mut grad, bias) = (vec![0.0; qkv.len()], Bias::of(op.forward)?);
    let mut bias_grad = vec![0.0; bias.as_ref().map_or(0, |bias| bias.table.len())];
    for query in queries(op.forward) {
        let (scores, mask) = (query.scores(&qkv, bias.as_ref()), query.mask()?);
        let output_grad = &output_grad[query.output()];
        // Equal to the mean of the probabilities' gradients, weighted by the probabilities.
        let mean_grad = dot(output_grad, &output[query.output()]);
        for (i, row) in query.sequence.clone().enumerate() {
            let (own, key) = (query.part(query.row, QUERY), query.part(row, KEY));
            let value = query.part(row, VALUE);
            let probability = (scores[i] - totals[query.head * rows + query.row]).exp();
            let probability_grad = mask[i] * dot(output_grad, &qkv[value.clone()]);
            let score_grad = probability * (probability_grad - mean_grad);
            if let Some(bias) = &bias {
                bias_grad[bias.index(&query, row)] += score_grad;
            }
            let product_grad = score_grad * query.scale();
            add_scaled(&mut grad[value], probability * mask[i], output_grad);
            add_scaled(&mut grad[own.clone()], product_grad, &qkv[key.clone()]);
            add_scaled(&mut grad[key], product_grad, &qkv[own]);
        }
    }
    if let Some(table_grad) = op.position_bias_grad {
        write(table_grad, Store::Add, &bias_grad)?;
    }
    write(op.qkv_grad, Store::Overwrite, &grad)
}
