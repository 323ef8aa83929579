//! Whether ranks can have the cards.

use super::Case;
use crate::facts::Card;
use crate::rules::RULES;
use crate::verdict::Level::{Problem, Warning};
use crate::verdict::Verdict;
use crate::wording::{card_in_words, process_in_words};

pub fn check(case: &Case<'_>) -> Vec<Verdict> {
    [visibility(case), age(case), slices(case), users(case)].into_iter().flatten().collect()
}

fn visibility(case: &Case<'_>) -> Option<Verdict> {
    let facts = case.facts;
    let list = facts.system.cuda_visible_devices.as_ref()?;
    let visible = facts.visible_gpus.as_ref()?;
    facts.driver.cuda.as_ref()?;
    let verdict = if visible.is_empty() {
        let level = if case.needs_gpus { Problem } else { Warning };
        Verdict::new(level, "gpus_hidden", format!("CUDA_VISIBLE_DEVICES={list} hides every GPU"))
    } else {
        let entry = list.split(',').map(str::trim).nth(visible.len());
        // An empty entry or a negative one ends the list on purpose.
        let entry = entry.filter(|entry| !entry.is_empty() && !entry.starts_with('-'))?;
        let message = format!("CUDA_VISIBLE_DEVICES={list} ends at {entry}, which names no GPU");
        Verdict::new(Warning, "visible_devices_cut", message)
    };
    let fix = "Name GPUs as `nvidia-smi -L` lists them, or use them all";
    Some(verdict.fix(fix).command("unset CUDA_VISIBLE_DEVICES"))
}

fn age(case: &Case<'_>) -> Option<Verdict> {
    let oldest = &RULES.coord.oldest_card;
    let (old, good): (Vec<_>, Vec<_>) = case.capabilities().partition(|(_, it)| *it < oldest);
    let (card, capability) = old.first()?;
    let name = card_in_words(card, capability);
    let message = format!("{name} is too old for coord, which needs {oldest}");
    let verdict = Verdict::new(Problem, "card_too_old", message);
    let others = good.iter().map(|(card, _)| *card);
    Some(match good.is_empty() {
        true => verdict.fix("Use a newer card, or train with --device cpu"),
        false => verdict.fix("Use the other cards only").command(select(others)),
    })
}

fn slices(case: &Case<'_>) -> Option<Verdict> {
    let slice = case.cards().find(|card| card.uuid.starts_with("MIG-"))?;
    let message = "a job can use only one MIG slice of a host, and no other GPU beside it";
    let verdict = Verdict::new(Problem, "mig_slices", message);
    let fix = "Turn MIG off, or use one slice";
    (case.cards().count() > 1).then(|| verdict.fix(fix).command(select([slice])))
}

fn users(case: &Case<'_>) -> Option<Verdict> {
    let is_busy = |card: &&Card| card.processes.as_ref().is_some_and(|it| !it.is_empty());
    let (busy, free): (Vec<_>, Vec<_>) = case.cards().partition(is_busy);
    let processes = busy.iter().flat_map(|card| card.processes.iter().flatten());
    let processes: Vec<_> = processes.map(process_in_words).collect();
    let message = format!("GPUs that a job would take are in use, by {}", processes.join("; "));
    let verdict = (!busy.is_empty()).then(|| Verdict::new(Warning, "gpus_in_use", message))?;
    if free.is_empty() {
        return Some(verdict.fix("Wait for those processes, or end them"));
    }
    Some(verdict.fix("Wait for those processes, or use the free cards only").command(select(free)))
}

/// The command that hides all other cards.
fn select<'a>(cards: impl IntoIterator<Item = &'a Card>) -> String {
    let uuids: Vec<_> = cards.into_iter().map(|card| &*card.uuid).collect();
    format!("export CUDA_VISIBLE_DEVICES={}", uuids.join(","))
}
