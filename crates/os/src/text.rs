//! The one place where a user's bytes become text. They are UTF-8, unless a byte-order mark, as
//! Windows programs write, or the user names another encoding.

use std::path::Path;
use std::{fs, io};

pub use encoding_rs::Encoding;
use encoding_rs::{DecoderResult, UTF_8};

/// Never part of UTF-8. It stands where decoding failed, so that the line can be named.
const MALFORMED: u8 = 0xff;

/// Gives UTF-8 that is invalid where the input was. The reader checks it, as it needs a `str`.
pub struct Decoder(encoding_rs::Decoder);

impl Decoder {
    /// For a file that begins with `start`. Also returns the length of its byte-order mark.
    pub fn new(start: &[u8], named: Option<&'static Encoding>) -> (Self, usize) {
        let (encoding, mark) = Encoding::for_bom(start).unwrap_or((named.unwrap_or(UTF_8), 0));
        (Self(encoding.new_decoder_without_bom_handling()), mark)
    }

    pub fn name(&self) -> &'static str {
        self.0.encoding().name()
    }

    pub fn is_utf8(&self) -> bool {
        self.0.encoding() == UTF_8
    }

    /// Decodes `buffer[start..]` in place.
    pub fn decode(&mut self, buffer: &mut Vec<u8>, start: usize, is_last: bool) {
        if self.is_utf8() {
            return;
        }
        let raw = buffer.split_off(start);
        // Three bytes of UTF-8 for each byte, and room for a character that was begun earlier.
        buffer.resize(start + 3 * raw.len() + 16, 0);
        let (mut rest, mut end) = (&raw[..], start);
        loop {
            let (result, read, written) =
                self.0.decode_to_utf8_without_replacement(rest, &mut buffer[end..], is_last);
            (rest, end) = (&rest[read..], end + written);
            if result == DecoderResult::InputEmpty {
                return buffer.truncate(end);
            }
            buffer[end] = MALFORMED;
            end += 1;
        }
    }
}

fn to_utf8(bytes: &[u8]) -> Vec<u8> {
    let (mut decoder, mark) = Decoder::new(bytes, None);
    let mut buffer = bytes[mark..].to_vec();
    decoder.decode(&mut buffer, 0, true);
    buffer
}

/// A whole file's text. The error names the first line with bad bytes.
pub fn decode(bytes: &[u8]) -> io::Result<String> {
    let bytes = to_utf8(bytes);
    let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let valid = valid.split('\0').next().unwrap_or_default();
    if valid.len() == bytes.len() {
        return Ok(valid.into());
    }
    let line = valid.split('\n').count();
    let message = format!("line {line} is not UTF-8 text. Save the file as UTF-8");
    Err(io::Error::new(io::ErrorKind::InvalidData, message))
}

/// For files in whose comments bad bytes do no harm.
pub fn decode_lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&to_utf8(bytes)).into_owned()
}

pub fn read(path: impl AsRef<Path>) -> io::Result<String> {
    decode(&fs::read(path)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_names_the_encoding_and_bad_bytes_name_their_line() {
        for bytes in
            [&b"\xc3\xa9"[..], b"\xef\xbb\xbf\xc3\xa9", b"\xff\xfe\xe9\0", b"\xfe\xff\0\xe9"]
        {
            assert_eq!(decode(bytes).unwrap(), "é");
        }
        for bytes in [&b"a\n\xe9"[..], b"a\n\0", b"\xff\xfea\0\n\0b"] {
            assert!(decode(bytes).unwrap_err().to_string().starts_with("line 2 "));
        }
    }
}
