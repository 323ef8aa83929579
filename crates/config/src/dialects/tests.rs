//! Holds `docs/recipes.md` to the flags that `coord launch` has.

use std::collections::BTreeSet;

use clap::{Args, Command};

use super::unused::{Answer, Unused};
use super::{LaunchCommand, NvidiaFlags, UnicoreFlags};
use crate::spelling::adapt;

const PAGE: &str = include_str!("../../../../docs/recipes.md");

fn mentioned() -> BTreeSet<String> {
    let is_in_a_name = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
    let flags =
        PAGE.split(|letter| !is_in_a_name(letter)).filter_map(|word| word.strip_prefix("--"));
    flags
        .filter(|flag| flag.starts_with(char::is_alphabetic))
        .map(|flag| flag.replace('-', "_"))
        .collect()
}

/// The flags' names, and their aliases.
fn names<Flags: Args>() -> [BTreeSet<String>; 2] {
    let command = adapt(Flags::augment_args(Command::new("launch")));
    let names = command.get_arguments().filter_map(|arg| arg.get_long());
    let aliases = command.get_arguments().filter_map(|arg| arg.get_all_aliases()).flatten();
    [names.map(String::from).collect(), aliases.map(String::from).collect()]
}

#[test]
fn the_page_has_every_flag_that_is_translated_and_none_that_does_not_exist() {
    let [all, aliases] = names::<LaunchCommand>();
    let mentioned = mentioned();
    let [nvidia, _] = names::<NvidiaFlags>();
    let [unicore, _] = names::<UnicoreFlags>();
    for flag in nvidia.iter().chain(&unicore).chain(&aliases) {
        assert!(mentioned.contains(flag), "the page lacks --{flag}");
    }
    for flag in &mentioned {
        let is_negation = flag.strip_prefix("no").is_some_and(|switch| all.contains(switch));
        assert!(
            all.contains(flag) || aliases.contains(flag) || is_negation,
            "there is no --{flag}"
        );
    }
}

#[test]
fn the_page_has_a_row_for_every_notice_and_refusal() {
    let row = |unused: &Unused| {
        let flags: Vec<_> = unused.flags().map(|(name, _)| format!("`--{name}`")).collect();
        let answer = if unused.answer == Answer::Notice { "notice" } else { "refused" };
        format!("| {} | {answer}: {} |", flags.join(", "), unused.why)
    };
    let is_such_a_row = |line: &&str| line.contains("| notice: ") || line.contains("| refused: ");
    let documented: Vec<_> = PAGE.lines().filter(is_such_a_row).collect();
    assert_eq!(documented.join("\n"), Unused::all().map(row).collect::<Vec<_>>().join("\n"));
}
