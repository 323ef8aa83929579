//! The tasks that a program knows, by name.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use coord_job::{ModelSpec, OrRefuse, refuse};
use serde_json::Value;

use crate::{Task, bert};

type Factory = dyn Fn(&Value) -> Result<Box<dyn Task>> + Send + Sync;

#[derive(Clone, Default)]
pub struct Registry {
    factories: BTreeMap<String, Arc<Factory>>,
}

impl Registry {
    pub fn builtin() -> Self {
        let mut registry = Self::default();
        registry.register(bert::TASK_NAME, bert::task);
        registry
    }

    /// `factory` makes the task from [`ModelSpec::config`]. It replaces any of the same name.
    pub fn register(
        &mut self,
        name: &str,
        factory: impl Fn(&Value) -> Result<Box<dyn Task>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.factories.insert(name.to_owned(), Arc::new(factory));
        self
    }

    pub fn names(&self) -> Vec<String> {
        self.factories.keys().cloned().collect()
    }

    pub fn task(&self, spec: &ModelSpec) -> Result<Box<dyn Task>> {
        let Some(factory) = self.factories.get(&spec.task) else {
            refuse!(
                "this program has no task named {:?}; choose one of: {}",
                spec.task,
                self.names().join(", ")
            );
        };
        factory(&spec.config).or_refuse()
    }
}
