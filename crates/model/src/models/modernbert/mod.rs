//! ModernBERT, and so mmBERT: its settings, presets and files. `model.rs` has the layers.

mod model;

use anyhow::{Context, Result, ensure};
use coord_job::SpecialIds;
use serde::Serialize;
use serde_json::{Value, json};

use super::config::{self, LayerType, activation, activation_name, for_hugging_face, token_id};
use super::rope::{self, Parameters, Rope, Scaling};
use crate::api::{
    Activation, DOCUMENTS_KEY, Graph, Model, Settings, first_module, is_named_as_a_head,
};
use crate::registry::{Builtin, Presets};
use crate::tasks::MaskedLm;

#[derive(Serialize)]
pub struct ModernBert {
    model_type: &'static str,
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    #[serde(serialize_with = "activation_name")]
    hidden_activation: Activation,
    #[serde(serialize_with = "activation_name")]
    classifier_activation: Activation,
    initializer_range: f64,
    norm_eps: f64,
    norm_bias: bool,
    attention_bias: bool,
    mlp_bias: bool,
    classifier_bias: bool,
    decoder_bias: bool,
    tie_word_embeddings: bool,
    embedding_dropout: f64,
    attention_dropout: f64,
    mlp_dropout: f64,
    /// A local layer sees half as many tokens to each side.
    local_attention: usize,
    global_attn_every_n_layers: usize,
    /// `None` where the key above says the same.
    layer_types: Option<Vec<LayerType>>,
    global_rope_theta: f64,
    local_rope_theta: f64,
    rope_scaling: Option<Scaling>,
    /// It plays no part here, but a classifier that is tuned from the export reads it.
    classifier_pooling: String,
    pad_token_id: Option<u32>,
    bos_token_id: Option<u32>,
    eos_token_id: Option<u32>,
    cls_token_id: Option<u32>,
    sep_token_id: Option<u32>,
    document_masking: bool,
}

impl Builtin for ModernBert {
    const NAME: &str = "modernbert";

    type Task = MaskedLm<false>;

    fn new(settings: &Settings<'_>) -> Result<Self> {
        config::refuse_unsupported(settings)?;
        settings.only("is_causal", false.into())?;
        settings.only_number("initializer_cutoff_factor", 2.0)?;
        let vocab_size = settings.size("vocab_size", 50_368)?;
        let layers = settings.size_up_to("num_hidden_layers", 22, 1 << 10)?;
        let positions = settings.length("max_position_embeddings", 8192)?;
        let (period, layer_types) = global_layers(settings, layers)?;
        let [global, local] = ropes(settings, positions)?;
        let local_attention = match settings.given("sliding_window") {
            Some(_) => 2 * settings.length("sliding_window", 0)?,
            None => settings.length("local_attention", 128)?,
        };
        let model = Self {
            model_type: Self::NAME,
            vocab_size,
            hidden_size: settings.size_up_to("hidden_size", 768, 1 << 14)?,
            intermediate_size: settings.size_up_to("intermediate_size", 1152, 1 << 16)?,
            num_hidden_layers: layers,
            num_attention_heads: settings.size_up_to("num_attention_heads", 12, 1 << 10)?,
            max_position_embeddings: positions,
            hidden_activation: activation(settings, "hidden_activation", Activation::Gelu)?,
            classifier_activation: activation(settings, "classifier_activation", Activation::Gelu)?,
            initializer_range: settings.number_in("initializer_range", 0.02, 0.0..100.0)?,
            norm_eps: settings.number_in("norm_eps", 1e-5, 1e-30..1.0)?,
            norm_bias: settings.flag("norm_bias", false)?,
            attention_bias: settings.flag("attention_bias", false)?,
            mlp_bias: settings.flag("mlp_bias", false)?,
            classifier_bias: settings.flag("classifier_bias", false)?,
            decoder_bias: settings.flag("decoder_bias", true)?,
            tie_word_embeddings: settings.flag("tie_word_embeddings", true)?,
            embedding_dropout: settings.rate("embedding_dropout", 0.0)?,
            attention_dropout: settings.rate("attention_dropout", 0.0)?,
            mlp_dropout: settings.rate("mlp_dropout", 0.0)?,
            local_attention,
            global_attn_every_n_layers: period,
            layer_types,
            global_rope_theta: global.rope_theta,
            local_rope_theta: local.rope_theta,
            rope_scaling: global.rope_scaling,
            classifier_pooling: settings.text("classifier_pooling")?.unwrap_or("cls").into(),
            pad_token_id: config::padding_id(settings, Some(50_283), vocab_size)?,
            bos_token_id: token_id(settings, "bos_token_id", Some(50_281))?,
            eos_token_id: token_id(settings, "eos_token_id", Some(50_282))?,
            cls_token_id: token_id(settings, "cls_token_id", Some(50_281))?,
            sep_token_id: token_id(settings, "sep_token_id", Some(50_282))?,
            document_masking: settings.flag(DOCUMENTS_KEY, true)?,
        };
        let Self { hidden_size: width, num_attention_heads: heads, .. } = model;
        ensure!(
            width.is_multiple_of(2 * heads),
            "hidden_size {width} does not give num_attention_heads {heads} heads of an even size, which rotary embeddings need; change one"
        );
        Ok(model)
    }

    fn task(settings: &Settings<'_>) -> Result<Self::Task> {
        MaskedLm::new(settings)
    }

    fn presets(specials: Option<SpecialIds>) -> Presets {
        let tiny = json!({
            "pad_token_id": specials.and_then(|ids| ids.pad),
            "cls_token_id": specials.map(|ids| ids.start),
            "sep_token_id": specials.map(|ids| ids.end),
        });
        let published = config::with_sizes(tiny.clone(), ["vocab_size"], [50_368]);
        let sizes =
            ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"];
        let presets = [
            ("modernbert_tiny", [3, 128, 192, 2], tiny),
            ("modernbert_base", [22, 768, 1152, 12], published.clone()),
            ("modernbert_large", [28, 1024, 2624, 16], published),
        ];
        presets.map(|(name, values, keys)| (name, config::with_sizes(keys, sizes, values))).into()
    }
}

fn periodic(period: usize, layer: usize) -> LayerType {
    if layer.is_multiple_of(period) {
        LayerType::FullAttention
    } else {
        LayerType::SlidingAttention
    }
}

/// `transformers` 4 knows only the period, so that is stored wherever one fits `layer_types`.
fn global_layers(
    settings: &Settings<'_>,
    layers: usize,
) -> Result<(usize, Option<Vec<LayerType>>)> {
    const PERIOD: &str = "global_attn_every_n_layers";
    let stated = settings.given(PERIOD).map_or(Ok(3), |_| settings.size(PERIOD, 3))?;
    let Some(types) = config::layer_types(settings, layers, |layer| periodic(stated, layer))?
    else {
        return Ok((stated, None));
    };
    let fits = |&period: &usize| (0..layers).all(|layer| types[layer] == periodic(period, layer));
    Ok((1..=layers).find(fits).map_or((stated, Some(types)), |period| (period, None)))
}

/// Of the global layers, and of the local ones.
fn ropes(settings: &Settings<'_>, positions: usize) -> Result<[Rope; 2]> {
    let by_type = Parameters::at(settings, "rope_parameters")?.unwrap_or_default();
    by_type.check_only_for(["full_attention", "sliding_attention"])?;
    let scaling = Parameters::at(settings, "rope_scaling")?;
    let read = |layer_type, theta| {
        let own = Parameters::at(&by_type.settings(), layer_type).context("rope_parameters")?;
        Rope::new(
            settings,
            &scaling.iter().fold(own.unwrap_or_default(), Parameters::overridden),
            theta,
            positions,
        )
    };
    let global = read("full_attention", rope::theta(settings, "global_rope_theta", 160_000.0)?)?;
    let local_theta = match settings.get("local_rope_theta") {
        Some(Value::Null) => global.rope_theta,
        _ => rope::theta(settings, "local_rope_theta", 10_000.0)?,
    };
    let local = read("sliding_attention", local_theta)?;
    ensure!(
        global.rope_scaling == local.rope_scaling,
        "rope_parameters scales full_attention and sliding_attention differently, which coord cannot train; give both the same rope_type and factors"
    );
    Ok([global, local])
}

impl ModernBert {
    fn head_size(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }

    fn ropes(&self) -> [Rope; 2] {
        [self.global_rope_theta, self.local_rope_theta]
            .map(|rope_theta| Rope { rope_theta, rope_scaling: self.rope_scaling })
    }

    fn window(&self, layer: usize) -> Option<usize> {
        let by_period = periodic(self.global_attn_every_n_layers, layer);
        let layer_type = self.layer_types.as_ref().map_or(by_period, |types| types[layer]);
        (layer_type == LayerType::SlidingAttention).then_some(self.local_attention / 2 + 1)
    }
}

impl Model for ModernBert {
    fn build(&self, graph: &mut Graph) -> Result<()> {
        self.forward(graph);
        Ok(())
    }

    fn imported_name(&self, name: &str) -> Option<String> {
        Some(match name.strip_prefix("model.").unwrap_or(name) {
            "decoder.weight" if self.tie_word_embeddings => {
                "model.embeddings.tok_embeddings.weight".into()
            }
            head if ["head", "decoder"].contains(&first_module(head)) => head.into(),
            body => format!("model.{body}"),
        })
    }

    fn is_head(&self, name: &str) -> bool {
        first_module(name) == "decoder" || is_named_as_a_head(name)
    }

    fn exported_config(&self) -> Option<Value> {
        let mut config = for_hugging_face(json!(self), "ModernBertForMaskedLM");
        if self.layer_types.is_some() {
            // `transformers` 4 would go by the period and compute another model. This makes it fail.
            config["global_attn_every_n_layers"] = Value::Null;
        }
        Some(config)
    }
}
