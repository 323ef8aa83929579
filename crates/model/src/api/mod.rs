//! What a user supplies: data handling, a model and a loss. The crate `coord` exports all of this
//! module, so it only ever grows.

mod check;
mod documents;
mod example;
mod host;
mod model;
pub(crate) mod settings;
mod task;

pub use self::check::{check_layer, check_loss};
pub(crate) use self::documents::Documents;
pub use self::example::{Example, Record};
pub(crate) use self::example::{Prediction, Tokens};
pub use self::host::{Layer, Loss};
pub use self::model::Model;
pub(crate) use self::model::{first_module, is_named_as_a_head, is_of_the_pooler};
pub use self::settings::Settings;
pub(crate) use self::settings::{DOCUMENTS_KEY, LOSS_KEY, TOKENS_KEY};
pub use self::task::{Task, TextLayout};
pub use crate::Init;
pub use crate::graph::{Activation, Attention, Graph, Index, Linear, Norm, Rotary, Table, Value};
