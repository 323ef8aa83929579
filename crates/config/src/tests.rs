//! From a command line and a file to the job's own `coord.toml`.

use anyhow::Result;
use clap::{Args, Command, FromArgMatches};
use coord_job::DeviceKind;
use toml::Table;

use crate::file::Values;
use crate::spelling::adapt;
use crate::{LaunchCommand, ModelSummary, Notices, Ranks, Resolved, Sizes, SourceSize};

fn launch() -> Command {
    adapt(LaunchCommand::augment_args(Command::new("launch")))
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    ["launch", "--output_dir=job"].into_iter().chain(line.split_whitespace())
}

/// What a job of two CPU ranks and 100 records stores.
fn stored(launch: Command, line: &str) -> Result<Table> {
    let notices = &mut Notices::default();
    let command = LaunchCommand::from_arg_matches(&launch.try_get_matches_from(words(line))?)?;
    let settings = command.translate(&|_, _| true, notices)?;
    let ranks = Ranks { count: 2, device: DeviceKind::Cpu, gpus: vec![], are_all_there: true };
    let scale = settings.scale(&ranks, notices)?;
    let model = ModelSummary {
        family: None,
        is_googles_bert: true,
        is_causal: false,
        is_pretrained: false,
    };
    let source =
        SourceSize { name: None, share: 1.0, records: 100, tokens: 1e4, record_tokens: 100.0 };
    let sizes =
        Sizes { model, parameters: 1000, width: 8, predicted_share: 0.15, sources: vec![source] };
    let resolved = Resolved {
        timeline: settings.timeline(&scale, &sizes, false)?,
        eval_fraction: settings.eval_fraction.unwrap_or(0.0),
        scale,
        do_eval: settings.evaluates(false, notices),
        eval_order: settings.eval_order(None),
    };
    Ok(settings.to_toml(&resolved, false)?.parse()?)
}

fn with_file(text: &str, line: &str) -> Result<Table> {
    let folder = coord_os::temporary::Folder::new()?;
    let path = folder.path().join("coord.toml");
    std::fs::write(&path, text)?;
    let given = launch().ignore_errors(true).try_get_matches_from(words(line))?;
    stored(Values::read(&path, &launch(), &given)?.apply(launch()), line)
}

#[test]
fn the_help_shows_googles_defaults() {
    let names = "train_batch_size save_checkpoints_steps seed learning_rate num_warmup_steps \
        optimizer lr_scheduler adam_betas adam_eps weight_decay clip_norm eval_batch_size \
        max_eval_steps precision z_loss eval_fraction eval_on_start keep_best_checkpoint";
    let command = launch();
    let as_shown = |name: &str| {
        let flag = command.get_arguments().find(|flag| flag.get_id() == name).unwrap();
        let help = flag.get_help().unwrap().to_string();
        format!("--{name}={} ", help.split_once("[default: ").unwrap().1.trim_end_matches(']'))
    };
    let line: String = names.split(' ').map(as_shown).collect();
    assert_eq!(stored(launch(), &line).unwrap(), stored(launch(), "").unwrap());
}

#[test]
fn the_command_line_wins_over_the_file_and_the_file_over_the_dialect() {
    let file = "dialect = 'unicore'\nlr = 0.5\nclip-norm = 2\narch = 'bert'";
    let table = with_file(file, "--clip_norm 3 --bert_config_file config.json").unwrap();
    assert_eq!(table["seed"].as_integer(), Some(1));
    assert_eq!(table["learning_rate"].as_float(), Some(0.5));
    assert_eq!(table["clip_norm"].as_float(), Some(3.0));
    assert!(!table.contains_key("arch"));
}

#[test]
fn what_a_flag_requires_may_be_in_the_file() {
    let table = with_file("data = 'folder'", "--valid_subset test").unwrap();
    assert!(table["eval_file"][0].as_str().unwrap().ends_with("test.lmdb"));
}

#[test]
fn a_subset_needs_its_folder_also_beside_a_file() {
    for (text, line) in [("train_subset = 'a'", ""), ("seed = 1", "--valid_subset a")] {
        let message = with_file(text, line).unwrap_err().to_string();
        assert!(message.contains("Uni-Core's data folder"), "{message}");
    }
}

#[test]
fn stored_settings_give_themselves_back() {
    for line in [
        "",
        "--horovod",
        "data --batch_size 4 --max_epoch 2 --warmup_ratio 0.5",
        "--source a:1:x,y --source b:2:z --source_option a:encoding=gbk",
    ] {
        let first = with_file("", line).unwrap();
        assert_eq!(with_file(&first.to_string(), "").unwrap(), first, "{line}");
    }
}

#[test]
fn a_mistake_in_the_file_is_named_with_its_line() {
    for (text, expected) in [
        ("\nseed = 'many'", "coord.toml:2: invalid value 'many' for '--seed <N>'"),
        ("learning_rate = 1\nlr = 2", "coord.toml:2: learning_rate is set twice"),
        ("nodes = 'hosts'\nranks = 2", "coord.toml:2: ranks cannot be used with nodes"),
    ] {
        let message = format!("{:#}", with_file(text, "").unwrap_err());
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_saved_path_of_another_system_must_be_given_again() {
    let path = if cfg!(windows) { "/corpus" } else { r"C:\corpus" };
    let saved = format!("first_ranks = 2\narch = 'bert_tiny'\ninput_file = ['{path}']");
    let refusal = with_file(&saved, "").unwrap_err().to_string();
    assert!(refusal.ends_with("give this machine's --input_file"), "{refusal}");
    with_file(&saved, "--input_file corpus").unwrap();
}
