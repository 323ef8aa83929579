//! The models besides Google's BERT, fresh masks, and parts that a user supplies.

mod builtin;
mod masks;
mod own;
mod rig;
