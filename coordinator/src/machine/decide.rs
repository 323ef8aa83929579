//! What to do once the ranks are at rest.

use coord_job::{Origin, SaveReason, StateVersion};

use super::generation::Formation;
use super::registry::{Life, Member};
use super::saving::Saving;
use super::{Action, Machine, MemberId, Outcome, WaitReason};

impl Machine {
    pub(super) fn decide(&mut self) {
        let registry = &self.registry;
        if !registry.unsettled.is_empty()
            || !registry.awaited_hosts.is_empty()
            || self.saves.is_being_written()
        {
            return;
        }
        let is_dying = |it: &Member| matches!(it.life, Life::Dying { .. });
        let has_starters = !registry.starting.is_empty()
            || (self.rules.sharding.is_some() && registry.members.values().any(is_dying));
        let expects_more =
            (has_starters && self.now < self.starters_until) || self.now < self.hosts_until;
        if self.finish_steps() {
            return;
        }
        let newest = self.newest_among(|_, member| member.life == Life::Up);
        if self.verdict.is_none() && (expects_more || self.awaits_backup(newest)) {
            return;
        }
        let step = newest.map(|version| version.step).or(self.saves.saved).unwrap_or(0);
        if let Some(version) = self.partly_saved_after(step)
            && matches!(self.save(version, SaveReason::Shortage), Saving::UnderWay)
        {
            return;
        }
        let ranks = self.next_ranks(newest);
        let keeps_state =
            newest.is_some_and(|it| self.is_whole_among(it, ranks.iter().copied(), None));
        let can_go_on = self.can_hold(&ranks) && keeps_state;
        let saving = match newest.zip(self.reason_to_save(step, can_go_on)) {
            Some((version, reason)) => self.save(version, reason),
            None => Saving::Done,
        };
        // Training need not wait for a checkpoint that is on its way, unless that is of a later step.
        let can_train = can_go_on
            && !self.saves.is_collecting_after(step)
            && self.verdict.is_none()
            && Some(step) < self.rules.last_step;
        if matches!(saving, Saving::UnderWay) || (self.saves.is_collecting() && !can_train) {
            return;
        }
        if self.saves_scattered_state(step) {
            return;
        }
        let stranded = self.saves.stranded_after(step);
        let is_held_up = stranded.is_some() || !keeps_state || self.rules.last_step == Some(step);
        match (self.verdict.clone(), stranded.map_or(saving, Saving::Failed)) {
            (Some(verdict), saving) => self.end(self.last_word(verdict, saving, step)),
            (None, Saving::Failed(error)) if is_held_up => {
                self.wait(WaitReason::Unsaved(error));
            }
            (None, _) => self.go_on(newest, step),
        }
    }

    /// A later state that is whole only with what orphans have left on their hosts' disks.
    fn partly_saved_after(&self, step: u64) -> Option<StateVersion> {
        self.states().take_while(|version| version.step > step).find(|&version| {
            let members = self.members_where(|_, member| member.life == Life::Up);
            self.saves
                .written(version)
                .is_some_and(|it| self.is_whole_among(version, members, Some(&it)))
        })
    }

    /// Ranks that are about to end leave their pieces of a later state on their hosts' disks, if
    /// hosts that cannot be reached may have the rest. Returns whether they are writing them.
    fn saves_scattered_state(&mut self, step: u64) -> bool {
        let is_ending = self.verdict == Some(Outcome::Stopped)
            || self.registry.members.values().any(|it| it.leaving && it.life == Life::Up);
        let later = self.states().next().filter(|version| version.step > step);
        is_ending
            && !self.registry.silent_hosts.is_empty()
            && later.is_some_and(|version| self.write_pieces(version, SaveReason::Orphaned))
    }

    fn reason_to_save(&self, step: u64, can_go_on: bool) -> Option<SaveReason> {
        let is_worthless = match self.verdict {
            Some(Outcome::NotFinite { .. }) => true,
            // Asking for this checkpoint is the way to wait for an earlier one, which may be sound.
            Some(Outcome::Diverged { .. }) => !self.saves.is_on_its_way,
            _ => false,
        };
        if step <= self.saves.saved.unwrap_or(0) || self.rules.last_step.is_none() || is_worthless {
            None
        } else if self.rules.last_step == Some(step) {
            Some(SaveReason::LastStep)
        } else if self.verdict.is_some() {
            Some(SaveReason::Stop)
        } else {
            let is_short = self.registry.usable().count() < self.rules.min_ranks;
            (is_short || !can_go_on).then_some(SaveReason::Shortage)
        }
    }

    fn last_word(&self, verdict: Outcome, saving: Saving, step: u64) -> Outcome {
        match (verdict, saving) {
            (Outcome::Stopped, Saving::Failed(error)) => {
                Outcome::Failed(format!("step {step} could not be saved: {error}"))
            }
            (Outcome::Stopped, _) if self.has_begun && self.steps.recorded > step + 1 => {
                Outcome::Failed(format!(
                    "step {} could not be saved, since no rank that has it can be reached. The same command resumes",
                    self.steps.recorded
                ))
            }
            (Outcome::Stopped, _)
                if self.rules.last_step == Some(step) && !self.rules.evaluates =>
            {
                Outcome::Finished
            }
            (verdict, _) => verdict,
        }
    }

    fn go_on(&mut self, newest: Option<StateVersion>, step: u64) {
        if let Some(last_step) = self.rules.last_step.filter(|&last_step| step > last_step) {
            return self.end(Outcome::Refused(format!(
                "checkpoint-{step} is past --num_train_steps {last_step}. Raise that, or choose another --output_dir"
            )));
        }
        let is_trained = self.rules.last_step.is_none_or(|last_step| step == last_step);
        if is_trained && (!self.rules.evaluates || self.steps.has_evaluated_last) {
            return self.end(Outcome::Finished);
        }
        let leavers =
            self.registry.members.iter().filter(|(_, it)| it.leaving && it.life == Life::Up);
        let leavers: Vec<_> = leavers.map(|(&id, _)| id).collect();
        if !leavers.is_empty() {
            leavers.into_iter().for_each(|id| self.dismiss_member(id));
            return self.decide();
        }
        if self.find_fault(newest) {
            return;
        }
        let have = self.registry.usable().count();
        let need = if is_trained { 1 } else { self.rules.min_ranks };
        let ranks = self.next_ranks(newest);
        if have < need {
            self.wait_for_ranks(WaitReason::TooFewRanks { have, need });
        } else if !self.can_hold(&ranks) {
            self.wait_for_ranks(WaitReason::TooLittleMemory { have });
        } else if self.live_until.is_some_and(|deadline| self.now < deadline) {
            self.wait(WaitReason::Lease);
        } else if (newest.is_none() || step + 1 < self.steps.recorded)
            && !self.registry.silent_hosts.is_empty()
            && self.now < self.silent_state_until
        {
            self.wait(WaitReason::SilentState);
        } else {
            self.choose_formation(ranks, newest, step, is_trained);
        }
    }

    fn wait_for_ranks(&mut self, reason: WaitReason) {
        let mut lives = self.registry.members.values().map(|member| member.life);
        if lives.clone().any(|life| matches!(life, Life::Starting { .. } | Life::Dying { .. })) {
            return;
        }
        let is_hopeless = self.registry.usable().next().is_none()
            && !self.registry.has_hosts_down()
            && lives.next().is_some();
        if is_hopeless {
            self.end(Outcome::Failed(format!(
                "no rank is left to train with. {}",
                self.watch.last_quarantine
            )));
        } else {
            self.wait(reason);
        }
    }

    fn wait(&mut self, reason: WaitReason) {
        if self.waiting_for.as_ref() != Some(&reason) {
            self.waiting_for = Some(reason.clone());
            self.actions.push(Action::Wait(reason));
        }
    }

    fn choose_formation(
        &mut self,
        ranks: Vec<MemberId>,
        newest: Option<StateVersion>,
        step: u64,
        is_trained: bool,
    ) {
        // If some of its pieces are only with spares, it has been saved by now.
        let newest = newest.filter(|&it| self.is_whole_among(it, ranks.iter().copied(), None));
        let origin = match (newest, self.saves.saved, &self.first_origin) {
            (Some(_), ..) => Origin::Memory,
            (None, Some(_), _) => Origin::Checkpoint,
            (None, None, Ok(origin)) => *origin,
            (None, None, Err(why)) => return self.end(Outcome::Refused(why.clone())),
        };
        let holds = |id: &MemberId| self.registry.members[id].version() == newest;
        let can_read = |&id: &MemberId| newest.and_then(|it| self.pieces_at_hand(id, it)).is_some();
        let source = newest.and(ranks.iter().position(holds).or(ranks.iter().position(can_read)));
        let source = source.unwrap_or(0) as u32;
        let was_missed = self.rules.evaluation_interval.is_some_and(|interval| {
            step.is_multiple_of(interval)
                && step > self.steps.evaluated
                && step >= self.steps.recorded
        });
        let is_start = self.steps.unevaluated_start == Some(step);
        self.steps.is_evaluating_last = is_trained;
        let formation = Formation {
            source,
            origin,
            step,
            version: newest,
            evaluate: is_trained || was_missed || is_start,
        };
        self.begin_generation(ranks, formation);
    }
}
