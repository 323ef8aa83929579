//! Token shards from texts that are one record each, such as Uni-Core's.

use std::path::PathBuf;

use anyhow::Result;
use coord_corpus::{TextRecords, Tokenizer};
use coord_job::{MaskingSettings, OrRefuse, TokenFormat, TokenLayout, refuse};
use coord_records::{Batch, Manifest};
use rayon::prelude::*;

use crate::dealer::{Dealer, shard_paths};
use crate::output::{Kind, NewFolder, check_shard_count};

const BATCH_BYTES: usize = 4 << 20;

#[derive(Clone, Debug)]
pub struct TextShards {
    pub output_dir: PathBuf,
    /// There are fewer if there are fewer texts.
    pub shards: usize,
    pub max_seq_length: usize,
    pub masking: MaskingSettings,
}

/// Deals a record for each text to the shards in turn, and returns their paths. `<unk>` stands for
/// the unknown token, and a text that is too long loses its end. The folder appears atomically.
pub fn write_token_shards(
    texts: impl Iterator<Item = Result<String>>,
    tokenizer: &Tokenizer,
    wish: &TextShards,
) -> Result<Vec<PathBuf>> {
    check_shard_count(wish.shards).or_refuse()?;
    let format = TokenFormat {
        layout: TokenLayout::Sentences,
        max_seq_length: wish.max_seq_length,
        vocab_size: tokenizer.size(),
        specials: tokenizer.specials(),
        masking: Some(wish.masking),
    };
    let folder = NewFolder::begin(&wish.output_dir, Kind::Records, false, &[])?;
    folder.clear()?;
    let entry = folder.add_tokenizer(tokenizer)?;
    let mut manifest =
        Manifest { tokenizer: Some(entry), tokens: Some(format), ..Manifest::default() };
    let mut dealer = Dealer::create(&shard_paths(folder.path(), wish.shards))?;
    let encoder = TextRecords { tokenizer, format };
    let mut texts = texts.fuse();
    while let Some(batch) = next_batch(&mut texts)? {
        let batches = batch.par_chunks(256).map(|texts| encoder.encode(texts));
        let batches = batches.collect::<Result<Vec<_>>>()?;
        dealer.deal(&batches.iter().flat_map(Batch::records).collect::<Vec<_>>())?;
    }
    if dealer.dealt() == 0 {
        refuse!("there is no text to make shards of");
    }
    dealer.finish_folder(folder.path(), &mut manifest)?;
    folder.sync()?;
    folder.publish()?;
    Ok(manifest.shards.keys().map(|name| wish.output_dir.join(name)).collect())
}

fn next_batch(texts: &mut impl Iterator<Item = Result<String>>) -> Result<Option<Vec<String>>> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    while bytes < BATCH_BYTES
        && let Some(text) = texts.next().transpose()?
    {
        // Even an empty text takes memory.
        bytes += text.len() + 64;
        batch.push(text);
    }
    Ok((bytes > 0).then_some(batch))
}
