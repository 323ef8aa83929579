//! What a rank is sent.

use anyhow::{Context, Error, Result};
use coord_job::{Command, DeviceKind, Form, RankSpec};

use crate::wire::to_rank::Message;
use crate::wire::{self, Empty};

/// Anything that a rank can be sent.
#[derive(Clone, Debug, PartialEq)]
pub enum RankInput {
    Spec(Box<RankSpec>),
    Command(Command),
    Block { key: wire::BlockKey, records: Vec<u8> },
    Folder(wire::Folder),
}

impl From<RankInput> for wire::ToRank {
    fn from(input: RankInput) -> Self {
        let message = match input {
            RankInput::Spec(spec) => Message::Spec(wire::RankSpec {
                job: serde_json::to_string(&spec.job).expect("a job's keys are strings"),
                supervision: Some(spec.supervision.into()),
                cuda: spec.device == DeviceKind::Cuda,
                local_rank: spec.local_rank,
                threads: spec.threads,
                address: spec.address.to_string(),
            }),
            RankInput::Folder(folder) => Message::Folder(folder),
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
            }),
            Command::Save => Message::Save(Empty {}),
            Command::Pause => Message::Pause(Empty {}),
            Command::Halt { generation } => Message::Halt(generation),
            Command::SaveNow(reason) => Message::SaveNow(wire::SaveReason::from(reason).into()),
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
                    device: if spec.cuda { DeviceKind::Cuda } else { DeviceKind::Cpu },
                    local_rank: spec.local_rank,
                    threads: spec.threads,
                    address: spec.address.parse()?,
                })));
            }
            Message::Block(wire::Block { key, records }) => {
                return Ok(Self::Block { key: key.context("a block has no key")?, records });
            }
            Message::Folder(folder) => return Ok(Self::Folder(folder)),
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
            }),
            Message::Save(_) => Command::Save,
            Message::Pause(_) => Command::Pause,
            Message::Halt(generation) => Command::Halt { generation },
            Message::SaveNow(reason) => {
                Command::SaveNow(wire::SaveReason::try_from(reason)?.into())
            }
            Message::Release(version) => Command::Release(version.into()),
            Message::Renew(_) => Command::Renew,
        };
        Ok(Self::Command(command))
    }
}
