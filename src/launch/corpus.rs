//! Divides a launch's files into those to train on and those to evaluate.

use std::path::PathBuf;

use anyhow::Result;
use coord_coordinator::folder::JOB_FILE;
use coord_shard_tool::Purpose;
use coord_store::Url;

use super::inputs::{Choice, Inputs, Matches};
use super::job_files::JobFiles;
use super::saved;
use crate::cli::launch_flags::LaunchFlags;

/// What the flags name, before it is known whether a job resumes.
pub struct Corpus {
    matches: Matches,
    /// A stored job goes on with its own files, even if a new one would be refused.
    choice: Result<Choice>,
    /// That of `--eval_file`, in a launch that trains too.
    held_out: Option<Choice>,
}

pub struct Division {
    /// In a launch that only evaluates, what it evaluates.
    pub inputs: Inputs,
    pub held_out: Option<Inputs>,
    /// The split that is evaluated unless the flags say otherwise.
    pub validation: Vec<PathBuf>,
}

impl Corpus {
    pub fn find(flags: &LaunchFlags) -> Result<Self> {
        let evaluated = (!flags.eval_file.is_empty()).then(|| {
            let matches = Matches::find("--eval_file", &flags.eval_file, flags)?;
            matches.choose(Purpose::Evaluation, &[], flags).map(|choice| (matches, choice))
        });
        // A launch that only evaluates needs no training data.
        let evaluated = match evaluated {
            Some(found) if !flags.trains() => {
                return found.map(|(matches, it)| Self { matches, choice: Ok(it), held_out: None });
            }
            Some(found) if flags.evaluates() => Some(found?),
            // Its files stay out of training, so that it can be turned on later.
            found => found.and_then(Result::ok),
        };
        let matches = Matches::find("--input_file", &flags.input_file, flags)?;
        let is_same = saved::anchored(&flags.input_file)? == saved::anchored(&flags.eval_file)?;
        let apart = evaluated.as_ref().filter(|_| !is_same).map(|(_, it)| it.inputs.paths());
        let choice = matches.choose(Purpose::Training, apart.unwrap_or_default(), flags);
        let may_resume = |folder: &PathBuf| Url::is_one(folder) || folder.join(JOB_FILE).exists();
        let choice = match flags.output_dir.as_ref().is_some_and(may_resume) {
            true => choice,
            false => Ok(choice?),
        };
        let held_out = evaluated.map(|(_, choice)| choice).filter(|_| flags.evaluates());
        Ok(Self { matches, choice, held_out })
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        let own = match &self.choice {
            Ok(it) => [it.inputs.paths(), &it.selection.validation].concat(),
            Err(_) => self.matches.patterns.iter().flat_map(|it| it.matches.clone()).collect(),
        };
        let held_out = self.held_out.iter().flat_map(|it| it.inputs.paths()).cloned();
        own.into_iter().chain(held_out).collect()
    }

    /// Turns evaluation on in `flags` if there is a validation split for it.
    pub fn divide(self, flags: &mut LaunchFlags, job: Option<&JobFiles>) -> Result<Division> {
        let Self { matches, choice, held_out } = self;
        let may_validate = flags.eval_file.is_empty() && flags.do_eval != Some(false);
        // Shards that are only evaluated need not be the job's, but text would replace its shards.
        let is_bound = flags.trains()
            || flags.eval_file.is_empty()
                && !choice.as_ref().is_ok_and(|it| matches!(it.inputs, Inputs::Shards(_)));
        let resumed = job.filter(|_| is_bound).map(|job| job.find(&matches, choice.as_ref().ok()));
        let (inputs, validation) = match resumed.transpose()?.flatten() {
            Some(resumed) => resumed,
            None => {
                let Choice { inputs, selection } = choice?;
                selection.announce(may_validate);
                (inputs, selection.validation)
            }
        };
        let mut division = Division { inputs, held_out: None, validation };
        if let Some(Choice { inputs, selection }) = held_out {
            selection.announce(false);
            division.held_out = Some(inputs);
        } else if may_validate && !division.validation.is_empty() {
            let validation = matches.inputs(division.validation.clone())?;
            (flags.do_train, flags.do_eval) = (Some(flags.trains()), Some(true));
            if flags.trains() {
                division.held_out = Some(validation);
            } else {
                let names = division.validation.iter().map(|it| it.display().to_string());
                (flags.eval_file, division.inputs) = (names.collect(), validation);
            }
        }
        Ok(division)
    }
}
