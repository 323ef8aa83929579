//! What a rank is sent.

use anyhow::{Context, Error, Result, ensure};
use coord_job::{Command, DeviceKind, Form, Ownership, RankSpec, Resharding};

use super::required_part;
use crate::wire::to_rank::Message;
use crate::wire::{self, Empty};

/// Anything that a rank can be sent.
#[derive(Clone, Debug, PartialEq)]
pub enum RankInput {
    Spec(Box<RankSpec>),
    Command(Command),
    Block { key: wire::BlockKey, records: Vec<u8> },
    Folder(wire::Folder),
    BackupFiles(wire::BackupFiles),
}

impl From<RankInput> for wire::ToRank {
    fn from(input: RankInput) -> Self {
        let message = match input {
            RankInput::Spec(spec) => Message::Spec(wire::RankSpec {
                job: serde_json::to_string(&spec.job).expect("a job's keys are strings"),
                supervision: Some(spec.supervision.into()),
                cuda: spec.device == DeviceKind::Cuda,
                wgpu: spec.device == DeviceKind::Wgpu,
                local_rank: spec.local_rank,
                threads: spec.threads,
                address: spec.address.to_string(),
            }),
            RankInput::Folder(folder) => Message::Folder(folder),
            RankInput::BackupFiles(files) => Message::BackupFiles(files),
            RankInput::Command(command) => return command.into(),
            RankInput::Block { key, records } => {
                Message::Block(wire::Block { key: Some(key), records })
            }
        };
        Self { message: Some(message) }
    }
}

impl From<Command> for wire::ToRank {
    fn from(command: Command) -> Self {
        let message = match command {
            Command::Prepare(assignment) => Message::Prepare(assignment.into()),
            Command::Form(form) => Message::Form(wire::Form {
                generation: form.generation,
                first_contact: form.first_contact,
                next_contact: form.next_contact,
                secret: form.secret,
                source: form.source,
                origin: wire::Origin::from(form.origin).into(),
                forget: form.forget,
                evaluate: form.evaluate,
                resharding: form.resharding.map(Into::into),
            }),
            Command::Save => Message::Save(Empty {}),
            Command::Pause => Message::Pause(Empty {}),
            Command::Halt { generation } => Message::Halt(generation),
            Command::SaveNow(part, reason) => Message::SaveNow(wire::SaveNow {
                part: Some(part.into()),
                reason: wire::SaveReason::from(reason).into(),
            }),
            Command::FinishStep => Message::FinishStep(Empty {}),
            Command::Release(version) => Message::Release(version.into()),
            Command::Renew => Message::Renew(Empty {}),
        };
        Self { message: Some(message) }
    }
}

impl TryFrom<wire::ToRank> for RankInput {
    type Error = Error;

    fn try_from(message: wire::ToRank) -> Result<Self> {
        let command = match message.message.context("a message to a rank is of an unknown kind")? {
            Message::Spec(spec) => {
                return Ok(Self::Spec(Box::new(RankSpec {
                    job: serde_json::from_str(&spec.job)?,
                    supervision: spec.supervision.context("no supervision is given")?.into(),
                    device: match (spec.cuda, spec.wgpu) {
                        (true, _) => DeviceKind::Cuda,
                        (_, true) => DeviceKind::Wgpu,
                        _ => DeviceKind::Cpu,
                    },
                    local_rank: spec.local_rank,
                    threads: spec.threads,
                    address: spec.address.parse()?,
                })));
            }
            Message::Block(wire::Block { key, records }) => {
                return Ok(Self::Block { key: key.context("a block has no key")?, records });
            }
            Message::Folder(folder) => return Ok(Self::Folder(folder)),
            Message::BackupFiles(files) => return Ok(Self::BackupFiles(files)),
            Message::Prepare(assignment) => Command::Prepare(assignment.into()),
            Message::Form(form) => Command::Form(Form {
                generation: form.generation,
                first_contact: form.first_contact,
                next_contact: form.next_contact,
                secret: form.secret,
                source: form.source,
                origin: wire::Origin::try_from(form.origin)?.into(),
                forget: form.forget,
                evaluate: form.evaluate,
                resharding: form.resharding.map(TryInto::try_into).transpose()?,
            }),
            Message::Save(_) => Command::Save,
            Message::Pause(_) => Command::Pause,
            Message::Halt(generation) => Command::Halt { generation },
            Message::SaveNow(wire::SaveNow { part, reason }) => {
                Command::SaveNow(required_part(part)?, wire::SaveReason::try_from(reason)?.into())
            }
            Message::FinishStep(_) => Command::FinishStep,
            Message::Release(version) => Command::Release(version.into()),
            Message::Renew(_) => Command::Renew,
        };
        Ok(Self::Command(command))
    }
}

impl From<Resharding> for wire::Resharding {
    fn from(Resharding { version, ownership, senders }: Resharding) -> Self {
        Self {
            version: Some(version.into()),
            copies: ownership.copies as u32,
            ranks: ownership.ranks.into_flattened(),
            senders: senders.into_iter().map(|it| it.map_or(-1, |rank| rank as i32)).collect(),
        }
    }
}

impl TryFrom<wire::Resharding> for Resharding {
    type Error = Error;

    fn try_from(
        wire::Resharding { version, copies, ranks, senders }: wire::Resharding,
    ) -> Result<Self> {
        ensure!(
            (1..=2).contains(&copies) && ranks.len() == 2 * senders.len(),
            "the ownership is malformed"
        );
        Ok(Self {
            version: version.context("the state has no name")?.into(),
            ownership: Ownership { copies: copies as usize, ranks: ranks.as_chunks().0.to_vec() },
            senders: senders.into_iter().map(|rank| rank.try_into().ok()).collect(),
        })
    }
}
