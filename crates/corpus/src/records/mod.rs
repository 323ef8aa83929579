//! Tokenized documents to records.

mod googles_order;
mod masked;
mod pairs;
mod streamed_order;
mod tokens;

pub use googles_order::GooglesOrder;
pub use streamed_order::StreamedOrder;
pub use tokens::encode_texts;
