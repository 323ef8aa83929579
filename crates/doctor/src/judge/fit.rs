//! Whether a version of CUDA goes with a host's driver and cards.

use super::Case;
use crate::Version;
use crate::rules::{Packages, RULES};
use crate::verdict::Verdict;
use crate::wording::card_in_words;

pub enum Misfit {
    OldDriver,
    OldCard,
    NewCard,
}

impl Case<'_> {
    /// True where there is no driver to judge.
    pub(super) fn driver_runs(&self, cuda: &Version) -> bool {
        let driver = &self.facts.driver;
        let oldest =
            |cuda: &Version| RULES.oldest_driver(cuda, self.facts.system.has_windows_driver());
        match &driver.cuda {
            // Releases of one major version run on each other's drivers, if they need the same.
            Some(own) if own.major() == cuda.major() => {
                oldest(own) >= oldest(cuda)
                    && (cuda.release() <= *own || !self.predates(oldest(cuda)))
            }
            Some(own) => own > cuda,
            None => driver.version.is_none(),
        }
    }

    /// The first drivers of CUDA 11 run no later release. A compatibility library stands in for one.
    fn predates(&self, oldest: Option<&Version>) -> bool {
        let driver = &self.facts.driver;
        let is_replaced = |version| RULES.cuda_of(version) < driver.cuda.as_ref();
        driver.version.as_ref().is_some_and(|it| Some(it) < oldest && !is_replaced(it))
    }

    /// With the reason, to follow the name of what was built for `cuda`.
    pub(super) fn misfit(&self, cuda: &Version) -> Option<(Misfit, String)> {
        let of_card = self.capabilities().find_map(|(card, capability)| {
            let name = card_in_words(card, capability);
            if let Some(oldest) = RULES.oldest_card(cuda).filter(|&oldest| capability < oldest) {
                let major = cuda.major();
                let reason = format!("{name} is too old for it: CUDA {major} starts at {oldest}");
                return Some((Misfit::OldCard, reason));
            }
            let first = RULES.first_cuda_for(capability).filter(|&first| cuda < first)?;
            let reason = format!("{name} is too new for it, and needs CUDA {first} or later");
            Some((Misfit::NewCard, reason))
        });
        // A card comes first, since no driver would cure it.
        of_card.or_else(|| {
            let reason = || format!("{} is too old for it", self.driver_in_words());
            (!self.driver_runs(cuda)).then(|| (Misfit::OldDriver, reason()))
        })
    }

    pub(super) fn driver_in_words(&self) -> String {
        let driver = &self.facts.driver;
        let name = driver.version.as_ref().map_or("the driver".into(), |it| format!("driver {it}"));
        let Some(cuda) = &driver.cuda else { return name };
        format!("{name}, which supports CUDA {cuda},")
    }

    /// The newest major version of CUDA whose latest packages would work here.
    pub(super) fn packages(&self) -> (u32, &'static Packages) {
        let fits = |cuda: &Version| self.misfit(&Version::of(&[cuda.major(), u32::MAX])).is_none();
        let found = RULES.packages.iter().rev().find(|(cuda, _)| fits(cuda));
        let (cuda, packages) = found.or(RULES.packages.first_key_value()).expect("there are some");
        (cuda.major(), packages)
    }

    /// Gives a verdict the fix of a driver that runs `cuda`.
    pub(super) fn with_driver_for(&self, cuda: &Version, verdict: Verdict) -> Verdict {
        let system = &self.facts.system;
        let driver = match RULES.oldest_driver(cuda, system.has_windows_driver()) {
            Some(oldest) => format!("NVIDIA's driver {oldest} or newer"),
            None => format!("a driver of NVIDIA's for CUDA {}", cuda.major()),
        };
        if system.is_wsl {
            return verdict.fix(format!("Install {driver} in Windows, and none inside WSL2"));
        }
        let verdict = verdict.fix(format!("Install {driver}, and reboot"));
        // The branch that the newest family starts with runs every CUDA, and is still kept up.
        let newest = RULES.packages.last_key_value().expect("there are some").0;
        let branch = RULES.oldest_driver(newest.max(cuda), false).map(Version::major);
        match branch {
            Some(branch) if system.is_like("ubuntu") => {
                verdict.command(format!("sudo apt-get install nvidia-driver-{branch}"))
            }
            Some(branch) if system.is_like("rhel") => {
                verdict.command(format!("sudo dnf module install nvidia-driver:{branch}-dkms"))
            }
            _ => verdict,
        }
    }
}
