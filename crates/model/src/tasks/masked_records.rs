//! Reads Google's records, whose masks are stored, and removes their padding.

use anyhow::{Result, bail, ensure};

use crate::api::{Example, Prediction, Record};
use crate::features::{IDS, LABELS, MASK, POSITIONS, WEIGHTS, all_below, below};

/// Weights are 0 or 1 in practice. The limit keeps their sum from overflowing.
const MAX_WEIGHT: f32 = 1024.0;

/// Returns the record's length with its padding.
pub fn read(record: &Record<'_>, vocab_size: usize, example: &mut Example) -> Result<usize> {
    let ids = record.indices(IDS)?;
    let mask = record.indices(MASK)?;
    check_lengths((IDS, ids.len()), example.most_tokens, &[(MASK, mask.len())])?;
    ensure!(mask.first() == Some(&1), "{MASK} must begin with 1, for the [CLS] token");
    all_below(MASK, &mask, 2)?;
    let shown = mask.iter().sum::<u32>() as usize;
    if mask[shown..].iter().sum::<u32>() == 0 {
        example.tokens.extend(&ids[..shown], 0);
    } else {
        for position in (0..mask.len()).filter(|&position| mask[position] == 1) {
            example.tokens.extend(&ids[position..=position], position);
        }
    }
    all_below(IDS, &example.tokens.ids, vocab_size)?;
    read_predictions(record, vocab_size, example)?;
    Ok(ids.len())
}

fn read_predictions(record: &Record<'_>, vocab_size: usize, example: &mut Example) -> Result<()> {
    let positions = record.indices(POSITIONS)?;
    let labels = record.indices(LABELS)?;
    let weights = record.floats(WEIGHTS)?;
    let others = [(LABELS, labels.len()), (WEIGHTS, weights.len())];
    check_lengths((POSITIONS, positions.len()), example.most_predictions, &others)?;
    for ((position, label), weight) in positions.into_iter().zip(labels).zip(weights) {
        ensure!(
            (0.0..=MAX_WEIGHT).contains(&weight),
            "{WEIGHTS} holds {weight}, outside 0 to {MAX_WEIGHT}"
        );
        if weight == 0.0 {
            continue;
        }
        let Some(token) = index_of(position, &example.tokens.positions) else {
            bail!("{POSITIONS} holds {position}, where {MASK} shows no token");
        };
        let label = below(LABELS, label.into(), vocab_size)?;
        example.predictions.push(Prediction { token, label, weight });
    }
    Ok(())
}

fn index_of(position: u32, positions: &[u32]) -> Option<usize> {
    // Unless the mask has gaps, a token's position is its index.
    if positions.get(position as usize) == Some(&position) {
        return Some(position as usize);
    }
    positions.binary_search(&position).ok()
}

/// The `others` must be as long as the first.
fn check_lengths((name, len): (&str, usize), most: usize, others: &[(&str, usize)]) -> Result<()> {
    ensure!(len <= most, "{name} has {len} values, and the job's limit is {most}");
    for &(name, found) in others {
        ensure!(found == len, "{name} has {found} values, and needs {len}");
    }
    Ok(())
}
