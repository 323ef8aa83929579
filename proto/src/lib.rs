//! The wire messages of coord and their conversions.

mod convert;

use std::io::Read;

/// Raised whenever a coordinator and a worker of different releases could misread each other.
pub const PROTOCOL_VERSION: u32 = 7;

/// Room for the largest message, which is a block of 256 records.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// The `.proto` files with their comments, as an encoded `FileDescriptorSet`.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

#[allow(clippy::large_enum_variant, reason = "a message lives only until it is sent or read")]
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/coord.v1.rs"));
}

pub use convert::RankInput;

/// A message as it travels between a worker and its rank: a little-endian `u32` length, then itself.
pub fn frame(message: &impl prost::Message) -> Vec<u8> {
    let length = message.encoded_len();
    let mut framed = Vec::with_capacity(4 + length);
    framed.extend((length as u32).to_le_bytes());
    message.encode(&mut framed).expect("a vector grows as needed");
    framed
}

/// Undoes [`frame`].
pub fn read_frame<M: prost::Message + Default>(input: &mut impl Read) -> anyhow::Result<M> {
    let mut header = [0; 4];
    input.read_exact(&mut header)?;
    let mut body = frame_body(header)?;
    input.read_exact(&mut body)?;
    Ok(M::decode(&body[..])?)
}

/// A buffer for the message that follows `header`.
pub fn frame_body(header: [u8; 4]) -> anyhow::Result<Vec<u8>> {
    let length = u32::from_le_bytes(header) as usize;
    anyhow::ensure!(length <= MAX_MESSAGE_BYTES, "a message of {length} bytes is too long");
    Ok(vec![0; length])
}
