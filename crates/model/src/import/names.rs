//! Which tensor of a file is which of the model's, and whether what is left over matters.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};
use coord_job::first_few;

use super::ImportReport;
use crate::Assembly;
use crate::api::{Model, first_module, is_named_as_a_head, is_of_the_pooler};

/// What DDP, `torch.compile`, FSDP, activation checkpointing and Lightning put into a name, around
/// the whole model or around any module of it.
const WRAPPERS: [&str; 7] = [
    "module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_fpw_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
    "_original_module",
];
/// These name their tensors as BERT does, and compute something else with them.
const ENCODERS: [&str; 6] = ["bert", "roberta", "electra", "ernie", "deberta", "data2vec_text"];
const ADAPTERS: [&str; 5] = ["lora", "adapter", "ia3", "prompt", "prefix"];
const MAX_PREFIX_DEPTH: usize = 16;
const NAMES_SHOWN: usize = 6;

fn is_of_an_adapter(name: &str) -> bool {
    let starts_as_one = |word: &str| ADAPTERS.iter().any(|start| word.starts_with(start));
    name.split(['.', '_']).any(starts_as_one)
}

/// The modules with which both names start, each with its dot.
fn shared_modules<'a>(name: &'a str, other: &str) -> &'a str {
    let shared = name.bytes().zip(other.bytes()).take_while(|(left, right)| left == right).count();
    let dot = name.as_bytes()[..shared].iter().rposition(|&byte| byte == b'.');
    &name[..dot.map_or(0, |dot| dot + 1)]
}

/// Finds the model's tensors by a file's names for them.
struct Finder<'a> {
    model: &'a dyn Model,
    tensors: BTreeSet<&'a str>,
}

impl<'a> Finder<'a> {
    fn find(&self, name: &str) -> Option<&'a str> {
        self.tensors.get(self.model.imported_name(name)?.as_str()).copied()
    }

    fn without_wrappers(&self, name: &str) -> String {
        if self.find(name).is_some() {
            return name.into();
        }
        name.split('.').filter(|module| !WRAPPERS.contains(module)).collect::<Vec<_>>().join(".")
    }

    /// A training script holds the model in an attribute of any name. These are the prefixes under
    /// which some of the model's tensors lie, with those tensors; the fullest comes first.
    fn prefixes<'n>(&self, names: &'n [String]) -> Vec<(&'n str, BTreeSet<&'a str>)> {
        let mut found = BTreeMap::<_, BTreeSet<_>>::new();
        for name in names {
            let starts = name.match_indices('.').map(|(dot, _)| dot + 1).take(MAX_PREFIX_DEPTH);
            for (prefix, rest) in [0].into_iter().chain(starts).map(|start| name.split_at(start)) {
                let Some(ours) = self.find(rest) else { continue };
                let holder = prefix.rsplit('.').nth(1).unwrap_or_default();
                if !ENCODERS.contains(&holder) || first_module(ours) == first_module(rest) {
                    found.entry(prefix).or_default().insert(ours);
                    break;
                }
            }
        }
        let mut found: Vec<_> = found.into_iter().collect();
        found.sort_by_key(|(_, tensors)| std::cmp::Reverse(tensors.len()));
        found
    }
}

/// How the tensors of a file fit a model.
#[derive(Default)]
pub(super) struct Mapping {
    /// The file's names for each of ours: several if a tied tensor is stored more than once.
    pub stored_names: BTreeMap<String, Vec<String>>,
    pub report: ImportReport,
    missing_from_body: Vec<String>,
    /// Those of the unused tensors that take part in what the file's model computes.
    needed: Vec<String>,
    /// The prefixes of two whole models, such as one and its moving average.
    rivals: Option<[String; 2]>,
}

impl Mapping {
    pub fn new(stored: &[String], assembly: &Assembly) -> Self {
        let model = &*assembly.parts.model;
        let ours = || assembly.layout.tensors().iter().map(|tensor| tensor.name.as_str());
        let body = || ours().filter(|name| !model.is_head(name));
        let finder = Finder { model, tensors: ours().collect() };
        let names: Vec<_> = stored.iter().map(|name| finder.without_wrappers(name)).collect();
        let prefixes = finder.prefixes(&names);
        let prefix = prefixes.first().map_or("", |(prefix, _)| prefix);

        let mut mapping = Self::default();
        let mut left = Vec::new();
        let mut used_modules = BTreeSet::new();
        let mut body_root = None;
        for (stored, name) in stored.iter().zip(&names) {
            // A head may lie beside the attribute that holds the body.
            let short = &name[shared_modules(name, prefix).len()..];
            if let Some(ours) = finder.find(short) {
                let twins = mapping.stored_names.entry(ours.into()).or_default();
                twins.insert(if short == ours { 0 } else { twins.len() }, stored.clone());
                used_modules.insert(first_module(short));
                if !model.is_head(ours) {
                    body_root = Some(shared_modules(name, body_root.unwrap_or(name)));
                }
            } else if model.imported_name(short).is_some() && !short.ends_with("._extra_state") {
                left.push((stored, name, short));
            }
        }
        for (stored, name, short) in left {
            let layer = short.rsplit_once('.').map_or(short, |(layer, _)| layer);
            let is_in_use = used_modules.contains(first_module(short))
                || finder.find(&format!("{layer}.weight")).is_some();
            let is_in_body =
                name.starts_with(body_root.unwrap_or_default()) && !is_named_as_a_head(short);
            if !is_of_the_pooler(short) && (is_in_use || is_in_body || is_of_an_adapter(short)) {
                mapping.needed.push(stored.clone());
            }
            mapping.report.unused.push(stored.clone());
        }
        let is_missing = |name: &&str| !mapping.stored_names.contains_key(*name);
        mapping.report.missing = ours().filter(is_missing).map(String::from).collect();
        mapping.missing_from_body = body().filter(is_missing).map(String::from).collect();
        let mut whole = prefixes.iter().filter(|(_, found)| body().all(|it| found.contains(it)));
        mapping.rivals = whole.next().zip(whole.next()).map(|(a, b)| [a.0.into(), b.0.into()]);
        mapping
    }

    /// Refuses a file whose model is not ours, heads aside. `file` names it.
    pub fn check(&self, file: &str) -> Result<()> {
        if let Some([first, second]) = &self.rivals {
            bail!(
                "{file} holds two models, under the prefixes {first:?} and {second:?}. Save the state_dict() of the one that you mean"
            );
        }
        let adapters: Vec<_> =
            self.needed.iter().filter(|name| is_of_an_adapter(name)).cloned().collect();
        ensure!(
            adapters.is_empty(),
            "{file} holds the tensors of an adapter, which the model would leave out: {}. Merge the adapter into its base model, as PEFT's merge_and_unload() does, and name what save_pretrained() then writes",
            listed(&adapters)
        );
        ensure!(
            !self.stored_names.is_empty(),
            "no tensor in {file} belongs to this model (it has {}). Name weights of the same architecture",
            listed(&self.report.unused)
        );
        let faults = [
            ("lacks tensors of the model's body", &self.missing_from_body),
            (
                "holds tensors that the model would leave out, which changes its results",
                &self.needed,
            ),
        ];
        let faults = faults.iter().filter(|(_, names)| !names.is_empty());
        let faults: Vec<_> =
            faults.map(|(what, names)| format!("{what}: {}", listed(names))).collect();
        ensure!(
            faults.is_empty(),
            "{file} {}. Name all the weights of a model of this architecture, with the configuration that they were made with",
            faults.join("; and it ")
        );
        Ok(())
    }
}

fn listed(names: &[String]) -> String {
    if names.is_empty() { "no weights".into() } else { first_few(names, NAMES_SHOWN) }
}
