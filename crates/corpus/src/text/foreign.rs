//! Refuses what is no corpus, by what it is, with the step that gets one.

use anyhow::{Result, bail, ensure};
use memchr::memmem;

const UNPACK: &str = "unpack it first";
const EXPORT: &str = "export its text as JSON Lines or Parquet";
const NO_TEXT: &str = "leave it out of the input";
const DOWNLOAD: &str = "download the file again, by a direct link and with any login that it needs";
pub const TOKENS: &str = "if it holds token ids without a header, as nanoGPT's files do, add \
                          --input_format uint16 (or uint32, for a vocabulary of over 65,536)";

/// Files that are known by their first bytes, whatever format the user names.
pub fn refuse_by_magic(start: &[u8]) -> Result<()> {
    let starts = |magics: &[&[u8]]| magics.iter().any(|magic| start.starts_with(magic));
    let holds =
        |text: &str| memmem::find(&start[..start.len().min(4096)], text.as_bytes()).is_some();
    let (kind, step) = match start {
        [b'P', b'K', 3, 4, ..] if holds("xl/") || holds("opendocument.spreadsheet") => {
            ("a spreadsheet", "save it as CSV")
        }
        [b'P', b'K', 3, 4, ..] if holds("[Content_Types].xml") || holds("mimetypeapplication/") => {
            ("an Office document or an e-book", "save it as plain text, or a spreadsheet as CSV")
        }
        [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            ("an Office document", "save it as plain text, or a spreadsheet as CSV")
        }
        [b'P', b'K', 3, 4, ..] if holds("/data.pkl") => (
            "a PyTorch file",
            "give weights as --init_checkpoint, and save token ids with NumPy's `tofile`",
        ),
        [b'P', b'K', 3, 4, ..] => ("a zip archive", UNPACK),
        [b'7', b'z', 0xbc, 0xaf, ..] => ("a 7z archive", UNPACK),
        [b'R', b'a', b'r', b'!', 0x1a, ..] => ("a RAR archive", UNPACK),
        [0x04, 0x22, 0x4d, 0x18, ..] => ("compressed with lz4", UNPACK),
        [0x1f, 0x8b, 8, ..] => ("compressed twice", UNPACK),
        _ if matches!(start.get(257..263), Some(b"ustar\0" | b"ustar ")) && start.contains(&0) => {
            ("a tar archive", UNPACK)
        }
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            ("UTF-32", "convert it with `iconv -f UTF-32 -t UTF-8`")
        }
        [0x80, 4 | 5, 0x95, _, _, _, _, 0, 0, 0, 0, ..]
        | [0x80, 2 | 3, b']' | b'}', b'q', ..]
        | [0x80, 2, 0x8a, 0x0a, 0x6c, ..] => {
            ("a Python pickle", "load it in Python, and write its text as JSON Lines")
        }
        _ if starts(&[b"\x93NUMPY"]) => (
            "a NumPy array",
            "if it holds token ids, save them with `numpy.load(…).astype(\"uint32\").tofile(…)`, \
             and add --input_format uint32",
        ),
        _ if starts(&[b"%PDF-"]) => ("a PDF", "take its text out, as with `pdftotext`"),
        _ if starts(&[b"SQLite format 3\0"]) => ("an SQLite database", EXPORT),
        _ if starts(&[b"\x89HDF\r\n"]) => ("HDF5", EXPORT),
        _ if starts(&[b"Obj\x01"]) => ("Avro", EXPORT),
        _ if starts(&[b"FEA1\0"]) => {
            ("Feather of version 1", "write it again with today's PyArrow")
        }
        _ if starts(&[b"TNTIDX\0\0"]) => {
            ("an index of fairseq's or an early Megatron's", "make it again with `mmap`")
        }
        [b'G', b'G', b'U', b'F', _, 0, ..] | [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => {
            ("a model's weights", NO_TEXT)
        }
        _ if starts(&[b"\x89PNG", b"\xff\xd8\xff\xe0", b"\xff\xd8\xff\xe1", b"GIF89a"]) => {
            ("an image", NO_TEXT)
        }
        _ if starts(&[b"\x7fELF"]) => ("a program", NO_TEXT),
        _ if starts(&[b"\0\x05\x16\x07", b"\0\0\0\x01Bud1"]) => ("macOS's metadata", NO_TEXT),
        _ => return Ok(()),
    };
    bail!("the file is {kind}; {step}")
}

/// What stands in for a file that was never downloaded.
pub fn refuse_placeholder(start: &[u8]) -> Result<()> {
    let Some(text) = str::from_utf8(start).ok().filter(|text| text.len() < 2048) else {
        return Ok(());
    };
    let text = text.trim();
    let starts = |words: &[&str]| words.iter().any(|word| text.starts_with(word));
    let is_one_line = !text.contains('\n');
    let (kind, step) = if starts(&["version https://git-lfs.", "# xet version"]) {
        ("a Git LFS pointer", "run `git lfs pull` in its repository, or `hf download`")
    } else if is_one_line && starts(&["/annex/", "../", ".git/"]) && text.contains("annex/objects/")
    {
        ("a git-annex pointer", "run `git annex get`")
    } else if text.contains("outs:") && text.contains("md5: ") && text.contains(" path: ") {
        ("a DVC pointer", "run `dvc pull`, and name the file that it gets")
    } else if is_one_line
        && starts(&[
            "404: Not Found",
            "Entry not found",
            "Repository not found",
            "Invalid username or password",
            "Invalid credentials in",
            "Access to dataset ",
            "Found. Redirecting to",
            "Temporary Redirect. Redirecting to",
            "{\"error\":\"",
        ])
    {
        bail!("the file is a server's answer ({text}), not the data; {DOWNLOAD}");
    } else {
        return Ok(());
    };
    bail!("the file is {kind}, not the data; {step}")
}

/// Text whose tags would be trained on. `ending` is that of the file's name.
pub fn refuse_markup(start: &[u8], ending: &str) -> Result<()> {
    let head = start.trim_ascii_start();
    let head = String::from_utf8_lossy(&head[..head.len().min(1024)]).to_lowercase();
    let starts = |words: &[&str]| words.iter().any(|word| head.starts_with(word));
    let is_tagged = starts(&["<?xml", "<!--"]);
    let (kind, step) = if starts(&["<mediawiki"]) || is_tagged && head.contains("<mediawiki") {
        ("a MediaWiki dump", "take its articles out with WikiExtractor, and name its output")
    } else if starts(&["<!doctype html", "<html", "<head>", "<body"])
        || is_tagged && head.contains("<html")
        || starts(&["<"]) && ["html", "htm"].contains(&ending)
    {
        match ending {
            "html" | "htm" => ("an HTML page", "take its text out, as with `trafilatura`"),
            _ => ("an HTML page, such as a failed download leaves", DOWNLOAD),
        }
    } else if starts(&["<?xml", "<error>"]) && head.contains("<error>") {
        ("a server's error in XML", DOWNLOAD)
    } else if starts(&["<?xml"]) || starts(&["<"]) && ending == "xml" {
        ("XML", EXPORT)
    } else if starts(&["{\\rtf"]) {
        ("RTF", "save it as plain text")
    } else if starts(&["warc/1.", "warc/0."]) {
        ("a web archive (WARC)", "take its pages' text out, as with `datatrove`")
    } else {
        return Ok(());
    };
    let is_named_as_data = !["", "txt", "html", "htm", "xml", "rtf"].contains(&ending);
    ensure!(!is_named_as_data, "the file is {kind}; {step}");
    bail!("the file is {kind}; {step}. To train on the markup itself, add --input_format text")
}

/// Text has hardly any control characters but for line ends, tabs, escapes and separators.
pub fn is_binary(start: &[u8]) -> bool {
    let controls = start.iter().filter(|byte| matches!(byte, 0..=7 | 0x0e..=0x19)).count();
    controls > 1 + start.len() / 32
}
