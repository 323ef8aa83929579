//! The tasks, models and losses that a program knows, by name.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use coord_job::{ModelSpec, OrRefuse, SpecialIds, refuse};
use serde::Serialize;
use serde_json::{Value, json};

use crate::api::{LOSS_KEY, Loss, Model, Settings, Task, TextLayout};
use crate::assembly::{Assembly, Parts};

/// The names of the built-in loss, which the device computes.
const CROSS_ENTROPY: [&str; 2] = ["cross_entropy", "masked_lm"];

type Factory<T> = Arc<dyn Fn(&Settings<'_>) -> Result<T> + Send + Sync>;

/// The names that `--arch` takes, each with the keys in which it differs from the model's defaults.
pub(crate) type Presets = Vec<(&'static str, Value)>;

/// A model that comes with coord. It serialises to the configuration that a job stores: every
/// default filled in, and the dimensions under BERT's names. [`Builtin::new`] reads that too.
pub(crate) trait Builtin: Model + Serialize + Sized {
    /// Its `model_type`, which also names its task.
    const NAME: &str;
    /// Other values of `model_type` that it reads. A preset may name one.
    const RELATIVES: &[&str] = &[];

    type Task: Task;

    fn new(settings: &Settings<'_>) -> Result<Self>;

    fn task(settings: &Settings<'_>) -> Result<Self::Task>;

    /// The vocabulary's size and its start and end tokens are added to each. A preset's own
    /// `vocab_size` serves where no vocabulary is known.
    fn presets(specials: Option<SpecialIds>) -> Presets;

    /// How many of the stored configuration's `max_position_embeddings` no token can have.
    fn reserved_positions(_config: &Value) -> usize {
        0
    }
}

/// What stays known of a built-in model even if a user's own takes its name.
#[derive(Clone)]
pub(crate) struct BuiltinEntry {
    pub name: &'static str,
    pub is_causal: bool,
    pub presets: fn(Option<SpecialIds>) -> Presets,
    pub reserved_positions: fn(&Value) -> usize,
}

#[derive(Clone)]
pub(crate) struct TaskEntry {
    make: Factory<Arc<dyn Task>>,
    pub layout: TextLayout,
}

#[derive(Clone)]
pub(crate) struct ModelEntry {
    pub make: Factory<Box<dyn Model>>,
    /// For a built-in model: its configuration, with every default filled in.
    pub complete: Option<fn(&Settings<'_>) -> Result<Value>>,
}

/// The tasks, models and losses that `--task`, `--arch` and `--loss` can name. Any task goes with
/// any model and loss. Adding a name again replaces it.
#[derive(Clone)]
pub struct Registry {
    pub(crate) tasks: BTreeMap<String, TaskEntry>,
    pub(crate) models: BTreeMap<String, ModelEntry>,
    pub(crate) losses: BTreeMap<String, Factory<Arc<dyn Loss>>>,
    pub(crate) builtins: Vec<BuiltinEntry>,
}

impl Default for Registry {
    /// Has the built-in models, and no task.
    fn default() -> Self {
        Self { tasks: BTreeMap::new(), ..Self::builtin() }
    }
}

impl Registry {
    /// `--task name` chooses it. It is also the default task of a model of the same name.
    pub fn add_task<T: Task>(
        &mut self,
        name: &str,
        make: impl Fn(&Settings<'_>) -> Result<T> + Send + Sync + 'static,
    ) -> &mut Self {
        let make: Factory<Arc<dyn Task>> = Arc::new(move |it| Ok(Arc::new(make(it)?)));
        self.tasks.insert(name.to_owned(), TaskEntry { make, layout: T::text_layout() });
        self
    }

    /// `--arch name` chooses it, as does a configuration file with this `model_type`.
    pub fn add_model<M: Model>(
        &mut self,
        name: &str,
        make: impl Fn(&Settings<'_>) -> Result<M> + Send + Sync + 'static,
    ) -> &mut Self {
        let make: Factory<Box<dyn Model>> = Arc::new(move |it| Ok(Box::new(make(it)?)));
        self.models.insert(name.to_owned(), ModelEntry { make, complete: None });
        self
    }

    /// `--loss name` chooses it, in place of cross-entropy.
    pub fn add_loss<L: Loss>(
        &mut self,
        name: &str,
        make: impl Fn(&Settings<'_>) -> Result<L> + Send + Sync + 'static,
    ) -> &mut Self {
        self.losses.insert(name.to_owned(), Arc::new(move |it| Ok(Arc::new(make(it)?))));
        self
    }

    /// Of the tasks.
    pub fn names(&self) -> Vec<String> {
        self.tasks.keys().cloned().collect()
    }

    /// Joins the task, the model and the loss that `spec` names.
    #[doc(hidden)]
    pub fn assemble(&self, spec: &ModelSpec) -> Result<Assembly> {
        let task = find("task", &self.tasks, &spec.task, &[])?;
        self.parts(task, &spec.config)
            .and_then(|parts| Assembly::new(parts, &spec.config))
            .or_refuse()
    }

    pub(crate) fn empty() -> Self {
        Self { tasks: [].into(), models: [].into(), losses: [].into(), builtins: Vec::new() }
    }

    pub(crate) fn add_builtin<M: Builtin>(&mut self) {
        let make: Factory<Box<dyn Model>> = Arc::new(|it| Ok(Box::new(M::new(it)?)));
        let complete = |settings: &Settings<'_>| Ok(json!(M::new(settings)?));
        for &name in [M::NAME].iter().chain(M::RELATIVES) {
            self.models
                .insert(name.into(), ModelEntry { make: make.clone(), complete: Some(complete) });
            self.builtins.push(BuiltinEntry {
                name,
                is_causal: M::Task::text_layout() == TextLayout::Packed,
                presets: if name == M::NAME { M::presets } else { |_| Vec::new() },
                reserved_positions: M::reserved_positions,
            });
            self.add_task(name, M::task);
        }
    }

    fn parts(&self, task: &TaskEntry, config: &Value) -> Result<Parts> {
        let settings = &Settings::new(config)?;
        Ok(Parts {
            task: (task.make)(settings)?,
            model: (self.model(settings)?.1.make)(settings)?,
            loss: self.loss(settings)?.map(|make| make(settings)).transpose()?,
            reads_pairs: task.layout == TextLayout::MaskedPairs,
        })
    }

    /// The model that `model_type` names. Google's configuration names none.
    pub(crate) fn model<'a>(&self, settings: &Settings<'a>) -> Result<(&'a str, &ModelEntry)> {
        let name = settings.text("model_type")?.unwrap_or("bert");
        Ok((name, find("model_type", &self.models, name, &[])?))
    }

    pub(crate) fn loss(&self, settings: &Settings<'_>) -> Result<Option<&Factory<Arc<dyn Loss>>>> {
        let name = settings.text(LOSS_KEY)?.filter(|name| !self.is_cross_entropy(name));
        name.map(|name| find("loss", &self.losses, name, &CROSS_ENTROPY)).transpose()
    }

    pub(crate) fn is_cross_entropy(&self, loss: &str) -> bool {
        CROSS_ENTROPY.contains(&loss) && !self.losses.contains_key(loss)
    }
}

pub(crate) fn find<'a, T>(
    kind: &str,
    entries: &'a BTreeMap<String, T>,
    name: &str,
    others: &[&str],
) -> Result<&'a T> {
    let Some(entry) = entries.get(name) else {
        let names: Vec<_> =
            others.iter().copied().chain(entries.keys().map(String::as_str)).collect();
        refuse!("this program has no {kind} named {name:?}; choose one of: {}", names.join(", "));
    };
    Ok(entry)
}
