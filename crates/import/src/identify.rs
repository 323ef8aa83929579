//! What a file or folder is that should hold weights and does not, and how to get the real thing.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

/// What a file is, and what to do about it.
type Kind = (&'static str, &'static str);

const HEAD_BYTES: u64 = 512;
const ORIGINAL: &str = "Name the safetensors or PyTorch weights that it was made from";
const RESAVE: &str = "Load it into a PyTorch model with from_tf=True or from_flax=True of transformers 4, and name what save_pretrained() writes";
const GGUF: Kind = ("a GGUF file, which is for inference", ORIGINAL);
const ONNX: Kind = ("an ONNX graph, which is for inference", ORIGINAL);
const KERAS: Kind = ("a Keras file", RESAVE);
pub const DISTRIBUTED_CHECKPOINT: &str = "Join the shards with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt`, and name model.pt";
pub const ZERO_CHECKPOINT: &str =
    "Run the zero_to_fp32.py that DeepSpeed saved with the checkpoint, and name what it writes";

/// The first bytes of a file.
pub fn head(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut head = Vec::new();
    File::open(path)?.take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok(head)
}

/// The length of its JSON header comes first.
pub fn is_safetensors(head: &[u8]) -> bool {
    head.get(4..9) == Some(b"\0\0\0\0{")
}

/// Refuses a file that is plainly neither safetensors, nor PyTorch's, nor TensorFlow's.
pub fn check_file(path: &Path) -> Result<()> {
    check_link(path)?;
    let head = head(path).with_context(|| coord_os::files::cannot_read(path))?;
    if let Some((kind, remedy)) = by_name(path).or_else(|| by_content(&head)) {
        bail!("{} is {kind}. {remedy}", path.display());
    }
    Ok(())
}

/// For a file whose own bytes may be text, or anything at all.
pub fn check_not_a_pointer(path: &Path) -> Result<()> {
    check_link(path)?;
    if let Some((kind, remedy)) = head(path).ok().and_then(|head| stand_in(&head)) {
        bail!("{} is {kind}. {remedy}", path.display());
    }
    Ok(())
}

fn check_link(path: &Path) -> Result<()> {
    let Some(target) = fs::read_link(path).ok().filter(|_| !path.exists()) else { return Ok(()) };
    let path = path.display();
    let target = target.display().to_string();
    ensure!(
        !target.contains("annex/objects"),
        "{path} is a git-annex link to a file that was never downloaded. Run `git annex get` in its folder"
    );
    bail!(
        "{path} is a link to {target}, which does not exist. Copy the model again, following links (`cp -rL`)"
    )
}

fn by_name(path: &Path) -> Option<Kind> {
    Some(match path.extension()?.to_str()? {
        "gguf" => GGUF,
        "onnx" => ONNX,
        "h5" | "keras" => KERAS,
        "msgpack" => ("a Flax file", RESAVE),
        "distcp" => ("one rank's shard of a distributed (FSDP) checkpoint", DISTRIBUTED_CHECKPOINT),
        "dvc" => ("a DVC pointer to a file that was never downloaded", "Run `dvc pull`"),
        "crdownload" | "part" | "incomplete" | "aria2" => {
            ("part of an unfinished download", "Finish the download, or start it again")
        }
        _ => return None,
    })
}

fn by_content(head: &[u8]) -> Option<Kind> {
    let again = "Download or copy it again";
    let archives = [&b"\x1f\x8b\x08"[..], b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh", b"7z\xbc\xaf"];
    Some(match head {
        [] => ("empty", again),
        _ if is_safetensors(head) => return None,
        _ if head.iter().all(|&byte| byte == 0) => ("blank, as an unfinished download is", again),
        [b'G', b'G', b'U', b'F', ..] => GGUF,
        [0x89, b'H', b'D', b'F', ..] => KERAS,
        // The version of the format, then the name of what wrote it or, without one, the graph.
        [0x08, 1..=20, 0x12 | 0x3a, ..] => ONNX,
        _ if archives.iter().any(|magic| head.starts_with(magic))
            || head.get(257..262) == Some(b"ustar") =>
        {
            ("an archive", "Unpack it, and name the weights in it")
        }
        _ if head.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace()) => {
            return None;
        }
        _ => stand_in(head).unwrap_or(("text, not weights", "If it was downloaded, it may be the server's error message: read it, and download the file again")),
    })
}

/// What a download leaves in place of the file.
fn stand_in(head: &[u8]) -> Option<Kind> {
    let text = String::from_utf8_lossy(head).to_lowercase();
    if text.contains("git-lfs") {
        let remedy =
            "Run `git lfs install` and `git lfs pull` in its folder, or name the model on the hub";
        Some(("a Git LFS pointer to a file that was never downloaded", remedy))
    } else if text.contains("annex/objects") {
        let remedy = "Run `git annex get` in its folder";
        Some(("a git-annex pointer to a file that was never downloaded", remedy))
    } else if text.contains("<!doctype html") || text.contains("<html") {
        let remedy = "Download the file itself (on the hub, its address has /resolve/ in place of /blob/), or name the model on the hub";
        Some(("an HTML page", remedy))
    } else {
        None
    }
}

/// Refuses a folder in which no weights were found, if its `entries` show why.
pub fn check_folder(folder: &Path, entries: &[PathBuf]) -> Result<()> {
    let adapter = folder.join("adapter_config.json");
    if adapter.is_file() {
        let config = serde_json::from_slice::<serde_json::Value>(&fs::read(adapter)?);
        let config = config.unwrap_or_default();
        let base = config["base_model_name_or_path"].as_str().unwrap_or("its base model");
        bail!(
            "it holds only a PEFT adapter, such as LoRA. Merge that into {base} with merge_and_unload(), and name what save_pretrained() then writes"
        );
    }
    for path in entries {
        check_link(path)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        ensure!(
            !name.contains("zero_pp_rank_"),
            "it holds the shards of a DeepSpeed ZeRO checkpoint. {ZERO_CHECKPOINT}"
        );
        ensure!(
            !name.contains("-00001-of-"),
            "it holds weights in parts, such as {name}, without the .index.json file that lists them. Copy that too"
        );
        if by_name(path).is_some() {
            check_file(path)?;
        }
    }
    Ok(())
}
