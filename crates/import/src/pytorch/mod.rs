//! What `torch.save` writes: a pickle that describes tensors, and their storages. These are members
//! of a zip file or, before PyTorch 1.6, follow the pickle.

mod layout;

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use zip::ZipArchive;

use crate::pickle::{Id, Pickle, Value};
use crate::tensors::{MAX_DIMENSIONS, Tensor, View, read_range};

/// How the older format starts: a pickle of its magic number.
const OLD_MAGIC: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

enum Storages {
    Zipped {
        archive: RefCell<ZipArchive<BufReader<File>>>,
        folder: String,
    },
    /// With the offset and length of each.
    Appended {
        file: File,
        places: HashMap<String, (u64, u64)>,
    },
}

impl Storages {
    fn gather(&self, key: &str, view: &View, dtype: Dtype) -> Result<Vec<u8>> {
        match self {
            Self::Zipped { archive, folder } => {
                let name = format!("{folder}/data/{key}");
                let mut archive = archive.borrow_mut();
                let member = archive.by_name(&name).with_context(|| name.clone())?;
                let size = member.size();
                view.gather(dtype, size, |range| part_of(member, range, size).context(name))
            }
            Self::Appended { file, places } => {
                let &(offset, length) = places.get(key).context("its storage is missing")?;
                let held = file.metadata()?.len().saturating_sub(offset);
                ensure!(length <= held, "its storage lies beyond the file's end; copy it again");
                view.gather(dtype, length, |range| {
                    read_range(file, offset + range.start, range.end - range.start)
                })
            }
        }
    }
}

/// The rest of the member is passed through, so that its checksum and its size are checked.
fn part_of(mut member: impl Read, range: Range<u64>, size: u64) -> Result<Vec<u8>> {
    let before = io::copy(&mut (&mut member).take(range.start), &mut io::sink())?;
    let mut bytes = Vec::new();
    (&mut member).take(range.end - range.start).read_to_end(&mut bytes)?;
    let found = before + bytes.len() as u64 + io::copy(&mut member, &mut io::sink())?;
    ensure!(found == size, "it has {found} bytes, and the archive says {size}");
    Ok(bytes)
}

/// Whether a file that starts so may be one.
pub fn starts(head: &[u8]) -> bool {
    head.starts_with(OLD_MAGIC) || head.starts_with(b"PK\x03\x04")
}

pub fn tensors(path: &Path) -> Result<Vec<Tensor>> {
    let (pickle, storages) = open(path)?;
    let storages = Rc::new(storages);
    let mut tensors = Vec::new();
    for (name, id) in layout::weights(&pickle) {
        let Some((Storage { class, key }, view)) = tensor(&pickle, id) else { continue };
        let dtype = match class {
            "torch.FloatStorage" => Dtype::F32,
            "torch.HalfStorage" => Dtype::F16,
            "torch.BFloat16Storage" => Dtype::BF16,
            "torch.DoubleStorage" if !view.shape.is_empty() => {
                bail!("{name} holds float64. Save it as float32")
            }
            _ => continue,
        };
        let shape = view.shape.clone();
        let key = key.to_owned();
        let storages = storages.clone();
        let load = Box::new(move || storages.gather(&key, &view, dtype));
        tensors.push(Tensor { name, dtype, shape, load });
    }
    layout::check_whole(&pickle, &tensors, &path.display().to_string())?;
    Ok(tensors)
}

fn open(path: &Path) -> Result<(Pickle, Storages)> {
    let shown = path.display();
    let damaged = || {
        format!(
            "{shown} is cut short or damaged, or torch.save did not write it. Download or copy it again"
        )
    };
    let file = File::open(path).with_context(|| format!("cannot read {shown}"))?;
    if read_range(&file, 0, OLD_MAGIC.len() as u64).with_context(damaged)? == OLD_MAGIC {
        return open_old(BufReader::new(file)).with_context(damaged);
    }
    let archive = ZipArchive::new(BufReader::new(file)).with_context(damaged)?;
    let names = (0..archive.len()).filter_map(|index| archive.name_for_index(index));
    let Some(folder) = names.filter_map(|name| name.strip_suffix("/data.pkl")).next() else {
        bail!(
            "{shown} is a zip archive that torch.save did not write. Unpack it, and name the weights in it"
        );
    };
    let folder = folder.to_owned();
    open_zipped(archive, folder).with_context(damaged)
}

fn open_zipped(
    mut archive: ZipArchive<BufReader<File>>,
    folder: String,
) -> Result<(Pickle, Storages)> {
    let order = member(&mut archive, &format!("{folder}/byteorder"));
    ensure!(!order.is_ok_and(|order| order == b"big"), "it is big-endian");
    let pickle = Pickle::read(&member(&mut archive, &format!("{folder}/data.pkl"))?[..])?;
    Ok((pickle, Storages::Zipped { archive: archive.into(), folder }))
}

/// Members are stored without compression, so none is larger than the file.
fn member(archive: &mut ZipArchive<BufReader<File>>, name: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut member = archive.by_name(name).with_context(|| name.to_owned())?;
    member.read_to_end(&mut bytes).with_context(|| name.to_owned())?;
    Ok(bytes)
}

fn open_old(mut input: BufReader<File>) -> Result<(Pickle, Storages)> {
    for _magic_version_and_platform in 0..3 {
        Pickle::read(&mut input)?;
    }
    let pickle = Pickle::read(&mut input)?;
    let keys = Pickle::read(&mut input)?;
    let widths: HashMap<_, _> = (pickle.persistent().filter_map(|id| storage(&pickle, id)))
        .map(|Storage { class, key }| (key, element_bytes(class)))
        .collect();
    let mut offset = input.stream_position()?;
    let file = input.into_inner();
    let mut places = HashMap::new();
    for &key in keys.sequence(keys.root).context("it lists no storages")? {
        let key = keys.text(key).context("a storage has no name")?;
        let width = widths.get(key).copied().flatten().context("a storage's type is unknown")?;
        let count = read_range(&file, offset, 8)?;
        let length = u64::from_le_bytes(count[..].try_into()?).saturating_mul(width);
        places.insert(key.to_owned(), (offset + 8, length));
        offset = (offset + 8).saturating_add(length);
    }
    Ok((pickle, Storages::Appended { file, places }))
}

fn element_bytes(class: &str) -> Option<u64> {
    match class.strip_prefix("torch.")?.strip_suffix("Storage")? {
        "Double" | "Long" => Some(8),
        "Float" | "Int" => Some(4),
        "Half" | "BFloat16" | "Short" => Some(2),
        "Byte" | "Char" | "Bool" => Some(1),
        _ => None,
    }
}

struct Storage<'a> {
    class: &'a str,
    key: &'a str,
}

fn storage(pickle: &Pickle, description: Id) -> Option<Storage<'_>> {
    let &[_, class, key, ..] = pickle.sequence(description)? else { return None };
    Some(Storage { class: pickle.text(class)?, key: pickle.text(key)? })
}

/// The arguments, if `id` is a call of a function whose name starts so.
fn arguments<'a>(pickle: &'a Pickle, id: Id, name: &str) -> Option<&'a [Id]> {
    let Value::Call { function, arguments, .. } = pickle[id] else { return None };
    pickle.text(function).filter(|function| function.starts_with(name))?;
    pickle.sequence(arguments)
}

/// `None` if `id` is something else.
fn tensor(pickle: &Pickle, id: Id) -> Option<(Storage<'_>, View)> {
    let parameter = arguments(pickle, id, "torch._utils._rebuild_parameter");
    let id = parameter.and_then(<[Id]>::first).map_or(id, |inner| *inner);
    let parts = arguments(pickle, id, "torch._utils._rebuild_tensor")?;
    let &[stored, start, shape, strides, ..] = parts else { return None };
    let Value::Persistent(description) = pickle[stored] else { return None };
    // One more than the limit is enough to be refused, and many tensors may share one long list.
    let sizes = |id| -> Option<Vec<usize>> {
        let items = pickle.sequence(id)?.iter().take(MAX_DIMENSIONS + 1);
        items.map(|&size| pickle.size(size)).collect()
    };
    let view = View { start: pickle.size(start)?, shape: sizes(shape)?, strides: sizes(strides)? };
    Some((storage(pickle, description)?, view))
}
