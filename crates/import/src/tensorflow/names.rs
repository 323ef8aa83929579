//! The names of Google's variables, as Hugging Face spells them.

/// What optimizers keep beside a variable.
const SLOTS: [&str; 6] = ["adam_m", "adam_v", "accum", "shadow", "Adam", "Adam_1"];

/// `None` for an optimizer's state.
pub fn rename(variable: &str) -> Option<String> {
    let (scope, last) = variable.rsplit_once('/').unwrap_or(("", variable));
    if SLOTS.contains(&last) {
        return None;
    }
    let ending = match last {
        "kernel" | "gamma" | "output_weights" => "weight".into(),
        "beta" | "output_bias" => "bias".into(),
        table if table.ends_with("_embeddings") => format!("{table}.weight"),
        other => other.into(),
    };
    let parts = scope.split('/').filter(|part| !part.is_empty()).map(|part| {
        match part.strip_prefix("layer_").filter(|number| number.parse::<u32>().is_ok()) {
            Some(number) => format!("layer.{number}"),
            None => part.into(),
        }
    });
    Some(parts.chain([ending]).collect::<Vec<_>>().join("."))
}
