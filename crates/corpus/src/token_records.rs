//! The records of token shards.

use coord_job::TokenFormat;
use coord_records::example::Builder;

use crate::Tokenizer;

/// One text as one record, as Uni-Core makes it: `<unk>` is the unknown token, and a text that is
/// too long loses its end.
pub fn text_record(text: &str, tokenizer: &Tokenizer, format: &TokenFormat) -> Vec<u8> {
    let specials = tokenizer.specials();
    let unknown = specials.unknown.and_then(|id| tokenizer.token(id)).unwrap_or("<unk>");
    let body = tokenizer.encode_with(&text.replace("<unk>", unknown), specials.unknown.as_slice());
    let mut ids = [&[specials.start], &body[..], &[specials.end]].concat();
    ids.truncate(format.max_seq_length);
    let mut builder = Builder::new();
    builder.int64s("input_ids", &ids.iter().map(|&id| id.into()).collect::<Vec<_>>());
    if format.masking.is_some_and(|masking| masking.whole_word) {
        let starts =
            ids.array_windows().map(|&[a, b]| i64::from(!tokenizer.continues_a_word(a, b)));
        builder.int64s("word_starts", &[1].into_iter().chain(starts).collect::<Vec<_>>());
    }
    builder.finish()
}
