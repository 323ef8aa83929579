//! Any encoding to UTF-8.

use anyhow::{Context, Result, bail};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Decoder, DecoderResult, Encoding, GB18030, GBK, UTF_8, UTF_16BE, UTF_16LE};

/// Never part of UTF-8. It stands where decoding failed, so that the line can be named.
const MALFORMED: u8 = 0xff;

pub fn by_name(name: &str) -> Result<&'static Encoding> {
    let label = name.to_lowercase().replace('_', "-");
    let label = match label.as_str() {
        "cp932" => "shift-jis",
        "cp936" => "gbk",
        "cp949" => "euc-kr",
        "cp950" => "big5",
        "latin-1" => "latin1",
        "utf-8-sig" => "utf-8",
        "utf-16-le" | "utf16" => "utf-16le",
        "utf-16-be" => "utf-16be",
        label => label,
    };
    Encoding::for_label_no_replacement(label.as_bytes()).with_context(|| {
        format!("--encoding {name} is unknown; give a name such as gb18030, big5 or windows-1252")
    })
}

pub enum Decoding {
    Utf8,
    /// `--encoding` was given, and all so far is ASCII. The file may yet turn out to be UTF-8.
    Undecided(&'static Encoding),
    From(Decoder),
}

impl Decoding {
    /// How to decode a file that begins with `start`, and the length of its byte-order mark.
    pub fn choose(start: &[u8], named: Option<&str>) -> Result<(Self, usize)> {
        if matches!(start, [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..]) {
            bail!("the text is UTF-32; convert it with `iconv -f UTF-32 -t UTF-8`");
        }
        let marked = Encoding::for_bom(start).or_else(|| Some((unmarked_utf16(start)?, 0)));
        Ok(match (marked, named.map(by_name).transpose()?) {
            (Some((encoding, mark)), _) => (Self::of(encoding), mark),
            (None, Some(named)) if named != UTF_8 && named.is_ascii_compatible() => {
                (Self::Undecided(named), 0)
            }
            (None, named) => (Self::of(named.unwrap_or(UTF_8)), 0),
        })
    }

    fn of(encoding: &'static Encoding) -> Self {
        match encoding == UTF_8 {
            true => Self::Utf8,
            false => Self::From(encoding.new_decoder_without_bom_handling()),
        }
    }

    /// Turns `buffer[start..]` into UTF-8. Nothing there means the end of the file.
    pub fn decode(&mut self, buffer: &mut Vec<u8>, start: usize) {
        if let Self::Undecided(named) = *self
            && !buffer[start..].is_ascii()
        {
            *self = Self::of(if is_surely_utf8(&buffer[start..], named) { UTF_8 } else { named });
        }
        let Self::From(decoder) = self else { return };
        let raw = buffer.split_off(start);
        // Three bytes of UTF-8 for each byte, and room for a character that was begun earlier.
        buffer.resize(start + 3 * raw.len() + 16, 0);
        let (result, _, written) =
            decoder.decode_to_utf8_without_replacement(&raw, &mut buffer[start..], raw.is_empty());
        buffer.truncate(start + written);
        if result != DecoderResult::InputEmpty {
            buffer.extend([MALFORMED, b'\n', b'\n']);
        }
    }

    /// Why `lines` are not UTF-8, and what to do.
    pub fn explain(&self, lines: &[u8]) -> String {
        if let Self::From(decoder) = self {
            let name = decoder.encoding().name();
            return format!("the text is not valid {name}; check --encoding, or repair the line");
        }
        let (characters, faults) = utf8_evidence(lines);
        if characters > 4 * faults {
            return "the text is not UTF-8 here, though it is elsewhere; repair the line, \
                    or drop what is damaged with `iconv -c -f UTF-8 -t UTF-8`"
                .into();
        }
        let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
        detector.feed(&lines[..lines.len().min(1 << 20)], false);
        let guess = detector.guess(None, Utf8Detection::Deny);
        let name = if guess == GBK { GB18030 } else { guess }.name();
        format!("the text is not UTF-8, and looks like {name}; if so, add --encoding {name}")
    }
}

/// A few bytes of a Chinese encoding can be valid UTF-8 by chance, but hardly as a character of
/// three bytes, or as an accented letter of a Latin word.
fn is_surely_utf8(bytes: &[u8], named: &'static Encoding) -> bool {
    let (characters, faults) = utf8_evidence(bytes);
    let is_telling = |window: &[u8]| {
        matches!(
            window,
            [0xe0..=0xf4, 0x80..=0xbf, 0x80..=0xbf]
                | [b'a'..=b'z', 0xc3, 0x80..=0xbf]
                | [0xc3, 0x80..=0xbf, b'a'..=b'z']
        )
    };
    let enough = if named.is_single_byte() || bytes.windows(3).any(is_telling) { 1 } else { 8 };
    faults == 0 && characters >= enough
}

/// The numbers of valid characters beyond ASCII and of faults. The end may be cut short.
fn utf8_evidence(bytes: &[u8]) -> (usize, usize) {
    let (mut characters, mut faults, mut rest) = (0, 0, bytes.len());
    for chunk in bytes.utf8_chunks() {
        rest -= chunk.valid().len() + chunk.invalid().len();
        characters += chunk.valid().bytes().filter(|&byte| byte >= 0xc0).count();
        faults += usize::from(rest > 0);
    }
    (characters, faults)
}

/// UTF-16 without a mark shows in the zero bytes of its spaces, line ends and ASCII.
fn unmarked_utf16(start: &[u8]) -> Option<&'static Encoding> {
    memchr::memchr(0, start)?;
    let units = start.as_chunks::<2>().0;
    let count = |wanted: fn(u8) -> bool| {
        let on_side = |side: usize| {
            units.iter().filter(|unit| wanted(unit[side]) && unit[1 - side] == 0).count()
        };
        (on_side(0), on_side(1))
    };
    let (spaces, ascii) = (count(|byte| b" \n\r".contains(&byte)), count(|byte| byte != 0));
    // In other encodings, hardly any of these bytes would stand beside a zero.
    let all_spaces = start.iter().filter(|byte| b" \n\r".contains(byte)).count();
    let (little, big) = match spaces.0.max(spaces.1) {
        most if most >= 2 && most * 10 > all_spaces => spaces,
        _ if ascii.0.max(ascii.1) * 2 > units.len() => ascii,
        _ => return None,
    };
    Some(if little >= big { UTF_16LE } else { UTF_16BE })
}
