//! Shards in S3, which are read a block at a time and never copied whole.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use coord_records::{Dataset, Disk, Manifest, Reader, ShardPlace, Storage, starts_as_tfrecord};
use coord_shard_tool::{Pattern as Matched, is_companion, is_metadata};
use coord_store::{Bucket, Object, Url};
use glob::{MatchOptions, Pattern};

use super::upload::marks_incomplete;

/// Enough of an object to tell shards from text, even if it is compressed.
const SNIFFED_BYTES: u64 = 64 << 10;

/// Files, or objects by their URLs.
#[derive(Clone)]
pub struct ShardList {
    pub paths: Vec<PathBuf>,
    storage: Arc<dyn Storage>,
}

/// All that is in each of some folders.
type Listings = BTreeMap<Url, Vec<Object>>;

#[derive(Debug, Default)]
struct Objects(HashMap<PathBuf, (Arc<Folder>, Object)>);

#[derive(Debug)]
struct Folder {
    bucket: Bucket,
    /// A copy of its manifest and vocabulary.
    companions: PathBuf,
}

impl From<Vec<PathBuf>> for ShardList {
    fn from(paths: Vec<PathBuf>) -> Self {
        Self { paths, storage: Arc::new(Disk) }
    }
}

impl ShardList {
    /// Each pattern is the URL of an object or a folder, or a glob.
    pub fn in_s3<'a>(patterns: impl Iterator<Item = &'a str>) -> Result<(Self, Vec<Matched>)> {
        let mut buckets = HashMap::new();
        let mut folders = BTreeMap::new();
        let mut found = Objects::default();
        let mut matched = Vec::new();
        for pattern in patterns {
            let url = Url::parse(pattern)?
                .with_context(|| format!("{pattern} is not in S3, as others are. Name one kind"))?;
            let bucket = match buckets.entry(url.bucket().to_owned()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Bucket::of(&url)?),
            };
            let mut listings = Listings::new();
            let objects = matches(bucket, &url, &mut listings)?;
            ensure!(!objects.is_empty(), "{pattern} matches no shard. Check the name");
            check_is_shard(bucket, &objects[0])?;
            let mut matches = Vec::new();
            for object in objects {
                let parent = object.url.parent();
                if !folders.contains_key(&parent) {
                    let listing =
                        listings.remove(&parent).map_or_else(|| bucket.list(&parent), Ok)?;
                    folders
                        .insert(parent.clone(), Arc::new(Folder::open(bucket, &parent, &listing)?));
                }
                let path = PathBuf::from(object.url.to_string());
                matches.push(path.clone());
                found.0.insert(path, (folders[&parent].clone(), object));
            }
            matched.push(Matched { text: pattern.into(), matches, is_word: false });
        }
        let paths = matched.iter().flat_map(|it| it.matches.clone()).collect();
        Ok((Self { paths, storage: Arc::new(found) }, matched))
    }

    /// `paths` are some of these.
    pub fn with_paths(&self, paths: Vec<PathBuf>) -> Self {
        Self { paths, storage: self.storage.clone() }
    }

    pub fn fingerprints(&self, scratch: &Path) -> Result<Vec<Option<u64>>> {
        Dataset::fingerprints(&self.storage, &self.paths, scratch)
    }

    pub fn open(self, scratch: &Path) -> Result<Dataset> {
        Dataset::open_in(self.storage, &self.paths, scratch)
    }
}

/// Notes the folders that it had to list in `listings`.
fn matches(bucket: &Bucket, url: &Url, listings: &mut Listings) -> Result<Vec<Object>> {
    let note =
        |object: &Object| listings.entry(object.url.parent()).or_default().push(object.clone());
    let is_glob = |url: &Url| url.to_string().contains(['*', '?', '[']);
    let mut objects = if is_glob(url) {
        let mut folders = std::iter::successors(Some(url.clone()), |url| Some(url.parent()));
        let folder = folders.find(|url| !is_glob(url)).expect("a bucket's name is no glob");
        let pattern =
            Pattern::new(&url.to_string()).with_context(|| format!("{url} is no glob"))?;
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let mut below = bucket.list_all(&folder)?;
        below.iter().for_each(note);
        below.retain(|object| pattern.matches_with(&object.url.to_string(), options));
        below
    } else {
        // Listing first gives the better error, since an answer to a look-up has no text.
        match bucket.list(url)? {
            inside if inside.is_empty() => return Ok(bucket.find(url)?.into_iter().collect()),
            inside => inside.into_iter().inspect(note).collect(),
        }
    };
    objects.retain(|object| {
        let name = object.url.file_name();
        !is_metadata(name) && !name.starts_with(['.', '_'])
    });
    let is_named_so = |it: &Object| it.url.file_name().replace('_', "").contains("tfrecord");
    if objects.iter().any(is_named_so) {
        let (shards, others): (Vec<_>, Vec<_>) = objects.into_iter().partition(is_named_so);
        if let Some(first) = others.first() {
            let count = others.len();
            let first = &first.url;
            tracing::warn!("passing over {count} object(s) that are not named as shards: {first}");
        }
        objects = shards;
    }
    Ok(objects)
}

fn check_is_shard(bucket: &Bucket, Object { url, bytes, .. }: &Object) -> Result<()> {
    let start = match bytes {
        0 => bail!("{url} is empty. Upload it again, or leave it out"),
        _ => bucket.read_once(url, 0..SNIFFED_BYTES.min(*bytes))?,
    };
    ensure!(
        starts_as_tfrecord(Reader::new(std::io::Cursor::new(start), Path::new(""))?),
        "{url} is not a TFRecord file, and only shards are read from S3. Download text first, or make shards of it with `shard-tool create --output_dir s3://…`"
    );
    Ok(())
}

impl Folder {
    fn open(bucket: &Bucket, url: &Url, objects: &[Object]) -> Result<Self> {
        let named: BTreeMap<_, _> = objects.iter().map(|it| (it.url.file_name(), it)).collect();
        ensure!(
            !objects.iter().any(marks_incomplete),
            "{url} is still being uploaded, or that was cut short. Wait, or run shard-tool again"
        );
        let mut present = named.clone();
        present.retain(|name, _| is_companion(name));
        let companions = bucket.cached(&Vec::from_iter(present))?;
        let manifest = Manifest::load(&companions).with_context(|| format!("in {url}"))?;
        if let Some(missing) =
            manifest.iter().flat_map(|it| it.missing(|name| named.contains_key(name))).next()
        {
            tracing::warn!("{url}/{missing} is listed in the manifest, and is not there");
        }
        Ok(Self { bucket: bucket.clone(), companions })
    }
}

impl Storage for Objects {
    fn bytes(&self, shard: &Path) -> Result<u64> {
        Ok(self.0[shard].1.bytes)
    }

    fn open(&self, shard: &Path) -> Result<Reader> {
        let (folder, object) = &self.0[shard];
        Reader::new(folder.bucket.open(object), shard)
    }

    fn read(&self, shard: &Path, part: Range<u64>) -> Result<Vec<u8>> {
        let (folder, object) = &self.0[shard];
        folder.bucket.read_once(&object.url, part)
    }

    fn place(&self, shard: &Path) -> Result<ShardPlace> {
        let (folder, object) = &self.0[shard];
        folder.bucket.presign(&object.url).map(ShardPlace::Url)
    }

    fn companions(&self, shard: &Path) -> PathBuf {
        self.0[shard].0.companions.clone()
    }

    fn is_distant(&self) -> bool {
        true
    }
}
