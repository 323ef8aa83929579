//! The tasks, models and losses that a program knows, by name.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use coord_job::{ModelSpec, OrRefuse, refuse};
use serde_json::Value;

use crate::Task;
use crate::api::{self, LOSS_KEY, Settings, TextLayout};
use crate::assembly::{Assembly, Parts};
use crate::models::{Bert, Builtin, Gpt2, Roberta, UniCoreBert};
use crate::tasks::{CausalLm, MaskedLm};

/// The names of the built-in loss, which the device computes.
const CROSS_ENTROPY: [&str; 2] = ["cross_entropy", "masked_lm"];

type Factory<T> = Arc<dyn Fn(&Settings<'_>) -> Result<T> + Send + Sync>;
type WholeFactory = Arc<dyn Fn(&Value) -> Result<Box<dyn Task>> + Send + Sync>;

#[derive(Clone)]
pub(crate) enum TaskEntry {
    Part(Factory<Arc<dyn api::Task>>, TextLayout),
    /// It brings its own model and loss.
    Whole(WholeFactory),
}

#[derive(Clone)]
pub(crate) struct ModelEntry {
    pub make: Factory<Box<dyn api::Model>>,
    /// For a built-in model: its configuration, with every default filled in.
    pub complete: Option<fn(&Settings<'_>) -> Result<Value>>,
}

/// The tasks, models and losses that `--task`, `--arch` and `--loss` can name. Any task goes with
/// any model and loss. Adding a name again replaces it.
#[derive(Clone)]
pub struct Registry {
    pub(crate) tasks: BTreeMap<String, TaskEntry>,
    pub(crate) models: BTreeMap<String, ModelEntry>,
    losses: BTreeMap<String, Factory<Arc<dyn api::Loss>>>,
}

impl Default for Registry {
    /// Has the built-in models, and no task.
    fn default() -> Self {
        let (tasks, models, losses) = Default::default();
        let mut registry = Self { tasks, models, losses };
        registry.add_builtin::<Bert>().add_builtin::<Roberta>();
        registry.add_builtin::<Gpt2>().add_builtin::<UniCoreBert>();
        registry
    }
}

impl Registry {
    /// Has the tasks and models `bert`, `roberta`, `gpt2` and `unicore_bert`.
    pub fn builtin() -> Self {
        let mut registry = Self::default();
        registry.add_task(Bert::NAME, MaskedLm::<true>::new);
        registry.add_task(Roberta::NAME, MaskedLm::<false>::new);
        registry.add_task(Gpt2::NAME, |_| Ok(CausalLm));
        registry.add_task(UniCoreBert::NAME, MaskedLm::<false>::uni_core);
        registry
    }

    /// `--task name` chooses it. It is also the default task of a model of the same name.
    pub fn add_task<T: api::Task>(
        &mut self,
        name: &str,
        make: impl Fn(&Settings<'_>) -> Result<T> + Send + Sync + 'static,
    ) -> &mut Self {
        let make: Factory<Arc<dyn api::Task>> = Arc::new(move |it| Ok(Arc::new(make(it)?)));
        self.tasks.insert(name.to_owned(), TaskEntry::Part(make, T::text_layout()));
        self
    }

    /// `--arch name` chooses it, as does a configuration file with this `model_type`.
    pub fn add_model<M: api::Model>(
        &mut self,
        name: &str,
        make: impl Fn(&Settings<'_>) -> Result<M> + Send + Sync + 'static,
    ) -> &mut Self {
        let make: Factory<Box<dyn api::Model>> = Arc::new(move |it| Ok(Box::new(make(it)?)));
        self.models.insert(name.to_owned(), ModelEntry { make, complete: None });
        self
    }

    /// `--loss name` chooses it, in place of cross-entropy.
    pub fn add_loss<L: api::Loss>(
        &mut self,
        name: &str,
        make: impl Fn(&Settings<'_>) -> Result<L> + Send + Sync + 'static,
    ) -> &mut Self {
        self.losses.insert(name.to_owned(), Arc::new(move |it| Ok(Arc::new(make(it)?))));
        self
    }

    /// Adds a task that brings its own model and loss, written against the crate `coord-model`,
    /// whose traits may change with any release. `factory` is given the job's configuration.
    pub fn register(
        &mut self,
        name: &str,
        factory: impl Fn(&Value) -> Result<Box<dyn Task>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.tasks.insert(name.to_owned(), TaskEntry::Whole(Arc::new(factory)));
        self
    }

    /// Of the tasks.
    pub fn names(&self) -> Vec<String> {
        self.tasks.keys().cloned().collect()
    }

    /// Joins the task, the model and the loss that `spec` names.
    #[doc(hidden)]
    pub fn assemble(&self, spec: &ModelSpec) -> Result<Assembly> {
        match find("task", &self.tasks, &spec.task, &[])? {
            TaskEntry::Whole(_) => refuse!("the task {} brings its own model", spec.task),
            TaskEntry::Part(make, layout) => self.join(make, *layout, &spec.config).or_refuse(),
        }
    }

    /// What a trainer trains.
    #[doc(hidden)]
    pub fn task(&self, spec: &ModelSpec) -> Result<Box<dyn Task>> {
        match find("task", &self.tasks, &spec.task, &[])? {
            TaskEntry::Whole(make) => make(&spec.config),
            TaskEntry::Part(make, layout) => {
                self.join(make, *layout, &spec.config).map(|it| Box::new(it) as _)
            }
        }
        .or_refuse()
    }

    fn join(
        &self,
        make_task: &Factory<Arc<dyn api::Task>>,
        layout: TextLayout,
        config: &Value,
    ) -> Result<Assembly> {
        let settings = &Settings::new(config)?;
        let parts = Parts {
            task: make_task(settings)?,
            model: (self.model(settings)?.1.make)(settings)?,
            loss: self.loss(settings)?.map(|make| make(settings)).transpose()?,
            reads_pairs: layout == TextLayout::MaskedPairs,
        };
        Assembly::new(parts, config)
    }

    /// The model that `model_type` names. Google's configuration names none.
    pub(crate) fn model<'a>(&self, settings: &Settings<'a>) -> Result<(&'a str, &ModelEntry)> {
        let name = settings.text("model_type")?.unwrap_or(Bert::NAME);
        Ok((name, find("model_type", &self.models, name, &[])?))
    }

    pub(crate) fn loss(
        &self,
        settings: &Settings<'_>,
    ) -> Result<Option<&Factory<Arc<dyn api::Loss>>>> {
        let name = settings.text(LOSS_KEY)?.filter(|name| !self.is_cross_entropy(name));
        name.map(|name| find("loss", &self.losses, name, &CROSS_ENTROPY)).transpose()
    }

    pub(crate) fn is_cross_entropy(&self, loss: &str) -> bool {
        CROSS_ENTROPY.contains(&loss) && !self.losses.contains_key(loss)
    }

    pub(crate) fn has_own_loss(&self, name: &str) -> bool {
        self.losses.contains_key(name)
    }

    fn add_builtin<M: Builtin>(&mut self) -> &mut Self {
        let make: Factory<Box<dyn api::Model>> = Arc::new(|it| Ok(Box::new(M::new(it)?)));
        let complete = |settings: &Settings<'_>| Ok(M::new(settings)?.config());
        self.models.insert(M::NAME.into(), ModelEntry { make, complete: Some(complete) });
        self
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
