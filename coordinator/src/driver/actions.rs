//! Carries out the state machine's actions.

use anyhow::Result;
use coord_job::{EventKind, JobEvent};
use coord_os::files::sync;
use coord_proto::RankInput;
use coord_proto::wire::to_worker::Message;
use coord_proto::wire::{Acknowledge, End};

use super::{Done, Driver};
use crate::machine::{Action, Membership, Outcome};

impl Driver<'_> {
    pub(super) fn perform(&mut self, action: Action) -> Result<Option<Outcome>> {
        match action {
            Action::Note(membership) => self.note(membership),
            Action::Start(id) => self.start_rank(id),
            Action::Kill(id) => self.send(id.host, Message::Kill(id.slot)),
            Action::Send(id, command) => self.deliver(id, RankInput::Command(command)),
            Action::SendState { host, others, generation, checkpoint } => {
                self.send_state(host, &others, generation, checkpoint)
            }
            Action::Begin { step, rewound } => {
                if rewound {
                    self.forget_losses_after(step)?;
                }
                self.journal.begin(self.checkpoints.identity(), step, rewound)?
            }
            Action::Wait(reason) => self.journal.wait(&reason),
            Action::RecordStep(mut metrics, records) => {
                if metrics.skipped {
                    let records: Vec<_> =
                        records.into_iter().map(|id| self.blocks.locate(id)).collect();
                    self.journal.record_skip(metrics.step, &records);
                }
                self.journal.record_step(&mut metrics);
                self.follow_loss(&metrics);
            }
            Action::RecordWork(work) => self.journal.record_work(work),
            Action::RecordEvent(event) => self.journal.record_event(&self.with_cause(event)),
            Action::RecordEvaluation { step, results } => {
                self.soundness.note_evaluation(&results);
                self.journal.record_evaluation(step, &results);
                self.mark_best(results.get("loss").map(|&loss| (step, loss)));
            }
            Action::Collect { hosts, is_in_parts, version, reason } => {
                self.collect(&hosts, is_in_parts, version, reason)
            }
            Action::AcknowledgeCheckpoint(step) => {
                self.saved_step = Some(step);
                self.mark_best([]);
                let acknowledge = Acknowledge { metrics_step: None, checkpoint_step: Some(step) };
                self.pool.send_to_all(&Message::Acknowledge(acknowledge));
            }
            Action::Dismiss(host) => self.send(host, Message::End(End { discard: false })),
            Action::End(outcome) => return Ok(Some(outcome)),
        }
        Ok(None)
    }

    /// A straggler's event keeps what its GPU's sensors said, which the status soon forgets.
    fn with_cause(&self, mut event: JobEvent) -> JobEvent {
        let rank = event.rank.filter(|_| event.event == EventKind::Slow);
        let status = rank.and_then(|rank| self.journal.status.ranks.get(rank as usize));
        if let Some(gpu) = status.and_then(|it| it.gpu.as_ref()) {
            event.reason += &format!(". Its GPU: {gpu}");
        }
        event
    }

    /// On a full disk the job goes on unnoted: a later launch learns the generation from the ranks.
    fn note(&mut self, Membership { generation, oldest_valid, rewound_to, ranks }: Membership) {
        self.upload.take().inspect(|upload| upload.abort());
        self.journal.status.generation = generation;
        self.journal.status.ranks =
            ranks.iter().zip(0..).map(|(&id, rank)| self.rank_status(id, rank)).collect();
        self.record.generation = generation;
        self.record.oldest_valid_generation = oldest_valid;
        self.record.rewound_to = rewound_to.map(|it| [it.generation, it.step]);
        let host = |index: u32| self.pool.hosts[index as usize].host.to_record();
        self.record.ranks = ranks.iter().map(|id| (host(id.host), id.slot)).collect();
        self.ranks = ranks;
        self.refresh_status();
        let written = self.write_record();
        self.journal.note(written);
    }

    /// A launch's own worker is not recorded, since its ranks do not outlast the launch.
    pub(super) fn write_record(&mut self) -> Result<()> {
        let hosts = self.pool.hosts.iter().filter(|it| !it.state.is_vacant && !self.is_local);
        self.record.hosts = hosts.map(|it| it.host.to_record()).collect();
        self.folder.write_cluster_record(&self.record)
    }

    /// Syncs the metrics, and lets the workers forget them.
    pub(super) fn acknowledge_metrics(&mut self) {
        self.folder.touch_cluster_record();
        if !self.journal.flush() {
            return;
        }
        let path = self.journal.metrics.path();
        let step = self.journal.metrics.last_step();
        self.tasks.spawn_blocking(move || {
            let acknowledge = Acknowledge {
                metrics_step: sync(&path).ok().map(|()| step),
                checkpoint_step: None,
            };
            Done::Send(None, Message::Acknowledge(acknowledge))
        });
    }
}
