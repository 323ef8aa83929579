//! What CUDA_VISIBLE_DEVICES means, worked out without starting CUDA.

use anyhow::{Result, ensure};
use coord_job::Gpu;

pub(crate) struct Card {
    pub(crate) gpu: Gpu,
    /// `Some` in MIG mode, in which only the slices compute.
    pub(crate) slices: Option<Vec<Gpu>>,
}

impl Card {
    fn usable(&self) -> &[Gpu] {
        self.slices.as_deref().unwrap_or(std::slice::from_ref(&self.gpu))
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Selection {
    Gpus(Vec<Gpu>),
    /// Only the driver knows which devices the entries mean.
    AskDriver,
}

/// The GPUs that `variable` leaves of `cards`, which are in the order of the bus. `by_bus` says
/// that CUDA numbers them in that order too; otherwise it puts the fastest first.
pub(crate) fn select(cards: &[Card], variable: Option<&str>, by_bus: bool) -> Result<Selection> {
    let usable: Vec<&Gpu> = cards.iter().flat_map(Card::usable).collect();
    let Some(list) = variable else {
        ensure!(
            cards.is_empty() || !usable.is_empty(),
            "this host's GPUs are in MIG mode and have no slices: create some, or turn MIG off"
        );
        return Ok(Selection::Gpus(usable.into_iter().cloned().collect()));
    };
    // The first entry decides whether the list holds numbers or names.
    let first = list.trim_start();
    let numbered = !first.starts_with("GPU-") && !first.starts_with("MIG-");
    let sliced = cards.iter().any(|card| card.slices.is_some());
    let alike = cards.windows(2).all(|pair| pair[0].gpu.name == pair[1].gpu.name);
    let mut chosen: Vec<Gpu> = Vec::new();
    for entry in list.split(',').map(str::trim) {
        let found = match number(entry) {
            Some(_) if numbered && (sliced || !(alike || by_bus)) => {
                return Ok(Selection::AskDriver);
            }
            Some(index) if numbered => usable.get(index).copied(),
            None if !numbered && stands_for_a_slice(cards, entry) => {
                return Ok(Selection::AskDriver);
            }
            None if !numbered => by_prefix(&usable, entry),
            _ => None,
        };
        let Some(gpu) = found else { break };
        ensure!(
            !chosen.contains(gpu),
            "CUDA_VISIBLE_DEVICES={list} names {} twice, so CUDA would see no GPU: name each once",
            gpu.uuid
        );
        chosen.push(gpu.clone());
    }
    Ok(Selection::Gpus(chosen))
}

/// As CUDA reads a number: whatever follows the digits is ignored.
fn number(entry: &str) -> Option<usize> {
    let entry = entry.strip_prefix('+').unwrap_or(entry);
    entry.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
}

fn by_prefix<'a>(gpus: &[&'a Gpu], prefix: &str) -> Option<&'a Gpu> {
    let mut matches = gpus.iter().filter(|gpu| gpu.uuid.starts_with(prefix));
    let first = matches.next()?;
    (prefix.len() > "GPU-".len() && matches.next().is_none()).then_some(first)
}

/// The older `MIG-GPU-<uuid>/<instance>/<instance>`, or the name of a card in MIG mode.
fn stands_for_a_slice(cards: &[Card], entry: &str) -> bool {
    let is_named = |card: &Card| card.slices.is_some() && card.gpu.uuid.starts_with(entry);
    entry.starts_with("MIG-GPU-") || (!entry.is_empty() && cards.iter().any(is_named))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(uuid: &str, name: &str) -> Gpu {
        Gpu {
            uuid: uuid.into(),
            name: name.into(),
            memory_bytes: 1 << 30,
            architecture: 80,
            wgpu: None,
        }
    }

    fn cards(last_name: &str) -> Vec<Card> {
        [gpu("GPU-aa11", "A100"), gpu("GPU-aa22", "A100"), gpu("GPU-bb33", last_name)]
            .map(|gpu| Card { gpu, slices: None })
            .into()
    }

    fn chosen(cards: &[Card], variable: Option<&str>, by_bus: bool) -> String {
        match select(cards, variable, by_bus).unwrap() {
            Selection::AskDriver => "ask".into(),
            Selection::Gpus(gpus) => {
                gpus.iter().map(|gpu| &gpu.uuid[4..]).collect::<Vec<_>>().join(" ")
            }
        }
    }

    #[test]
    fn a_list_is_read_as_cuda_reads_it() {
        assert_eq!(chosen(&cards("A100"), None, false), "aa11 aa22 bb33");
        for (list, expected) in [
            ("", ""),
            ("-1", ""),
            ("NoDevFiles", ""),
            ("2,0", "bb33 aa11"),
            (" 1 , 2,", "aa22 bb33"),
            ("0,2,-1,1", "aa11 bb33"),
            ("1,3,0", "aa22"),
            ("1,,0", "aa22"),
            ("1gpu,0", "aa22 aa11"),
            ("99999999999999999999999", ""),
            ("GPU-bb33,GPU-aa11", "bb33 aa11"),
            ("GPU-b,GPU-aa2", "bb33 aa22"),
            ("GPU-b,GPU-aa,GPU-aa11", "bb33"),
            ("GPU-b,,GPU-aa11", "bb33"),
            ("GPU-cc,GPU-aa11", ""),
            ("GPU-b,0", "bb33"),
            ("0,GPU-b", "aa11"),
        ] {
            assert_eq!(chosen(&cards("A100"), Some(list), false), expected, "{list}");
        }
    }

    #[test]
    fn a_gpu_named_twice_is_an_error() {
        for list in ["1,0,1", "GPU-aa22,GPU-aa2"] {
            let error = select(&cards("A100"), Some(list), false).unwrap_err();
            assert!(error.to_string().contains("GPU-aa22 twice"), "{error}");
        }
    }

    #[test]
    fn numbers_among_unlike_cards_are_left_to_the_driver() {
        let cards = cards("H100");
        assert_eq!(chosen(&cards, Some("0"), false), "ask");
        assert_eq!(chosen(&cards, Some("0"), true), "aa11");
        assert_eq!(chosen(&cards, Some("GPU-bb33"), false), "bb33");
    }

    #[test]
    fn slices_stand_in_for_their_card() {
        let mut cards = cards("A100");
        cards[0].slices = Some(vec![gpu("MIG-cc44", "A100 MIG"), gpu("MIG-dd55", "A100 MIG")]);
        assert_eq!(chosen(&cards, None, false), "cc44 dd55 aa22 bb33");
        assert_eq!(chosen(&cards, Some("MIG-dd55"), false), "dd55");
        for list in ["0", "GPU-aa11", "MIG-GPU-aa11/1/0"] {
            assert_eq!(chosen(&cards, Some(list), true), "ask");
        }
        cards[0].slices = Some(Vec::new());
        assert!(select(&cards[..1], None, false).is_err());
    }
}
