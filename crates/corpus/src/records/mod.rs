//! Tokenized documents to records.

mod googles_order;
mod masked;
mod pairs;
mod streamed_order;
mod tokens;

pub use googles_order::in_googles_order;
pub use streamed_order::StreamedOrder;
pub use tokens::TextRecords;
