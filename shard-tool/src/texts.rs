//! Token shards from texts that are one record each, such as Uni-Core's.

use std::path::PathBuf;

use anyhow::Result;
use coord_corpus::{Tokenizer, encode_texts};
use coord_job::{MaskingSettings, TokenFormat, TokenLayout, refuse};
use coord_records::Manifest;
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
    options: &TextShards,
) -> Result<Vec<PathBuf>> {
    check_shard_count(options.shards)?;
    let format = TokenFormat {
        layout: TokenLayout::Sentences,
        max_seq_length: options.max_seq_length,
        vocab_size: tokenizer.size(),
        specials: tokenizer.specials(),
        masking: Some(options.masking),
    };
    let folder = NewFolder::begin(&options.output_dir, Kind::Records, false, &[])?;
    folder.clear()?;
    let entry = folder.add_tokenizer(tokenizer)?;
    let mut manifest =
        Manifest { tokenizer: Some(entry), tokens: Some(format), ..Manifest::default() };
    let mut dealer = Dealer::create(&shard_paths(folder.path(), options.shards))?;
    let mut texts = texts.fuse();
    while let Some(batch) = next_batch(&mut texts)? {
        let batches = batch.par_chunks(256).map(|texts| encode_texts(texts, tokenizer, format));
        dealer.deal_batches(&batches.collect::<Result<Vec<_>>>()?)?;
    }
    if dealer.dealt() == 0 {
        refuse!("there is no text to make shards of");
    }
    dealer.finish_folder(folder.path(), &mut manifest)?;
    folder.sync()?;
    folder.publish()?;
    Ok(manifest.shards.keys().map(|name| options.output_dir.join(name)).collect())
}

fn next_batch(texts: &mut impl Iterator<Item = Result<String>>) -> Result<Option<Vec<String>>> {
    let mut batch = Vec::new();
    let mut bytes = 0;
    while bytes < BATCH_BYTES
        && let Some(text) = texts.next().transpose()?
    {
        // Even an empty text takes memory.
        bytes += text.len() + 64;
        batch.push(text);
    }
    Ok((bytes > 0).then_some(batch))
}
