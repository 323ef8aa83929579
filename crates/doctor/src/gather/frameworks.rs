//! PyTorch and TensorFlow, read from their installed files, since importing them takes seconds.

use std::path::Path;

use coord_nvidia::survey::{Surroundings, matching};

use super::files::{distinct, text};
use crate::Version;
use crate::facts::{Framework, FrameworkKind};
use crate::rules::RULES;

const TENSORFLOW_PACKAGES: [&str; 4] =
    ["tensorflow", "tensorflow_cpu", "tensorflow_gpu", "tf_nightly"];

pub fn find(host: &Surroundings) -> Vec<Framework> {
    let sites = distinct(host.python_sites());
    sites.iter().flat_map(|site| [pytorch(site), tensorflow(site)]).flatten().collect()
}

fn pytorch(site: &Path) -> Option<Framework> {
    let source = text(site.join("torch/version.py"));
    Some(Framework {
        name: FrameworkKind::PyTorch,
        version: assigned(&source, "__version__")?.into(),
        path: site.join("torch"),
        cuda: assigned(&source, "cuda").and_then(Version::parse),
        cudnn: None,
    })
}

fn tensorflow(site: &Path) -> Option<Framework> {
    let version = TENSORFLOW_PACKAGES.iter().find_map(|package| {
        let record = matching(site, &format!("{package}-*.dist-info")).pop()?;
        Some(record.file_stem()?.to_str()?.split_once('-')?.1.to_owned())
    })?;
    // In 1.15 to 2.1, `tensorflow` only forwards to `tensorflow_core`.
    let path = ["tensorflow_core", "tensorflow"]
        .map(|it| site.join(it))
        .into_iter()
        .find(|it| it.is_dir())?;
    let source = text(path.join("python/platform/build_info.py"));
    let value = |key: &str| entry(&source, key).or_else(|| assigned(&source, key));
    let tested = Version::parse(&version).and_then(|release| RULES.tensorflow_build(&release));
    let has_cuda = value("is_cuda_build") == Some("True");
    let built_for = |key: &str, tested: Option<&Version>| {
        let stated =
            value(key).or_else(|| value(&format!("{key}_number"))).and_then(Version::parse);
        stated.or_else(|| tested.cloned()).filter(|_| has_cuda)
    };
    Some(Framework {
        name: FrameworkKind::TensorFlow,
        cuda: built_for("cuda_version", tested.map(|build| &build.cuda)),
        cudnn: built_for("cudnn_version", tested.map(|build| &build.cudnn)),
        version,
        path,
    })
}

/// Of `name = value`, or `name: type = value`.
fn assigned<'a>(source: &'a str, name: &str) -> Option<&'a str> {
    let assignments = source.lines().filter_map(|line| line.split_once('='));
    let mut named =
        assignments.filter(|(left, _)| left.split(':').next().map(str::trim) == Some(name));
    literal(named.next()?.1)
}

/// Of `('key', value)`, or `'key': value`.
fn entry<'a>(source: &'a str, key: &str) -> Option<&'a str> {
    literal(source.split_once(&format!("'{key}'"))?.1)
}

fn literal(text: &str) -> Option<&str> {
    text.split([' ', ',', ':', '\'', '"', ')', '}', '\r', '\n']).find(|word| !word.is_empty())
}
