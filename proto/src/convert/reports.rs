//! What a rank reports.

use std::time::Duration;

use anyhow::{Context, Error, Result, bail};
use coord_job::{Holding, Report, StateVersion};

use super::required_part;
use crate::wire::from_rank::Message;
use crate::wire::{self, Empty};

impl From<Report> for wire::FromRank {
    fn from(report: Report) -> Self {
        let message = match report {
            Report::Idle { generation, holding, saving } => {
                let prepared = holding.as_ref().and_then(|it| it.prepared).map(Into::into);
                let holding = holding.map(|it| it.part.into());
                Message::Idle(wire::Idle { generation, holding, saving, prepared })
            }
            Report::Ready { generation, contact } => {
                Message::Ready(wire::Ready { generation, contact })
            }
            Report::Joined { version, backend } => {
                Message::Joined(wire::Joined { version: Some(version.into()), backend })
            }
            Report::Stepped { generation, metrics, records } => Message::Stepped(wire::Stepped {
                version: Some(wire::StateVersion { generation, step: metrics.step }),
                metrics: serde_json::to_string(&metrics).expect("metrics' keys are strings"),
                records: records.into_iter().map(Into::into).collect(),
            }),
            Report::Began { version, work } => Message::Began(wire::Began {
                version: Some(version.into()),
                work: wire::Work::from(work).into(),
            }),
            Report::Checksum { version, sum, pieces } => {
                let pieces = pieces.into_iter().collect();
                Message::Checksum(wire::Checksum { version: Some(version.into()), sum, pieces })
            }
            Report::Evaluated { version, results } => Message::Evaluated(wire::Evaluated {
                version: Some(version.into()),
                results: results.into_iter().collect(),
            }),
            Report::Saved { part, reason, error } => Message::Saved(wire::Saved {
                part: Some(part.into()),
                reason: wire::SaveReason::from(reason).into(),
                error,
            }),
            Report::NotFinite { version, tensor } => {
                Message::NotFinite(wire::NotFinite { version: Some(version.into()), tensor })
            }
            Report::Beat { activity, pace } => Message::Beat(wire::Beat {
                activity: wire::Activity::from(activity).into(),
                nanoseconds_per_record: pace.map(|pace| pace.as_nanos() as u64),
            }),
            Report::Broken { generation, message, suspect } => {
                Message::Broken(wire::Broken { generation, message, suspect })
            }
            Report::Leaving => Message::Leaving(Empty {}),
            Report::BadRecord { record, reason } => {
                Message::BadRecord(wire::BadRecord { record: Some(record.into()), reason })
            }
            Report::Failed { message, refused } => {
                Message::Failed(wire::Failed { message, refused })
            }
        };
        Self { message: Some(message) }
    }
}

fn required(version: Option<wire::StateVersion>) -> Result<StateVersion> {
    version.map(Into::into).context("a report names no step")
}

impl TryFrom<wire::FromRank> for Report {
    type Error = Error;

    fn try_from(message: wire::FromRank) -> Result<Self> {
        Ok(match message.message.context("a rank's report is of an unknown kind")? {
            Message::Idle(wire::Idle { generation, holding, saving, prepared }) => {
                let part = holding.map(TryInto::try_into).transpose()?;
                let holding = part.map(|part| Holding { part, prepared: prepared.map(Into::into) });
                Self::Idle { generation, holding, saving }
            }
            Message::Ready(wire::Ready { generation, contact }) => {
                Self::Ready { generation, contact }
            }
            Message::Joined(wire::Joined { version, backend }) => {
                Self::Joined { version: required(version)?, backend }
            }
            Message::Stepped(wire::Stepped { version, metrics, records }) => Self::Stepped {
                generation: required(version)?.generation,
                metrics: serde_json::from_str(&metrics)?,
                records: records.into_iter().map(Into::into).collect(),
            },
            Message::Began(wire::Began { version, work }) => Self::Began {
                version: required(version)?,
                work: wire::Work::try_from(work)?.into(),
            },
            Message::Checksum(wire::Checksum { version, sum, pieces }) => Self::Checksum {
                version: required(version)?,
                sum,
                pieces: pieces.into_iter().collect(),
            },
            Message::Evaluated(wire::Evaluated { version, results }) => Self::Evaluated {
                version: required(version)?,
                results: results.into_iter().collect(),
            },
            Message::Saved(wire::Saved { part, reason, error }) => Self::Saved {
                part: required_part(part)?,
                reason: wire::SaveReason::try_from(reason)?.into(),
                error,
            },
            Message::NotFinite(wire::NotFinite { version, tensor }) => {
                Self::NotFinite { version: required(version)?, tensor }
            }
            Message::Beat(wire::Beat { activity, nanoseconds_per_record }) => Self::Beat {
                activity: wire::Activity::try_from(activity)?.into(),
                pace: nanoseconds_per_record.map(Duration::from_nanos),
            },
            Message::Broken(wire::Broken { generation, message, suspect }) => {
                Self::Broken { generation, message, suspect }
            }
            Message::Leaving(_) => Self::Leaving,
            Message::BadRecord(wire::BadRecord { record, reason }) => {
                Self::BadRecord { record: record.context("no record is named")?.into(), reason }
            }
            Message::Failed(wire::Failed { message, refused }) => Self::Failed { message, refused },
            Message::BlockWanted(_)
            | Message::BlockWantedLater(_)
            | Message::FolderWanted(_)
            | Message::Backup(_) => {
                bail!("a request to the worker is not a report")
            }
        })
    }
}
