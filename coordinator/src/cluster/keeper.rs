//! One task for each host, which passes on what its worker says and dials again when it is lost.

use std::sync::Arc;
use std::time::Duration;

use coord_proto::wire::FromWorker;
use tokio::sync::mpsc;
use tonic::Streaming;

use super::dial::{self, Dialer, Held, Link};
use crate::hosts::Host;

const REDIAL_INTERVAL: Duration = Duration::from_millis(500);
/// After a worker that answers has turned the job down, or been turned down.
const REFUSAL_INTERVAL: Duration = Duration::from_secs(2);

pub enum News {
    Held(Box<Link>),
    Message(FromWorker),
    /// The stream has ended. `cleanly` means that the worker closed it, with no rank left.
    Lost {
        reason: String,
        cleanly: bool,
    },
    Unreached {
        reason: String,
        is_gone: bool,
        has_answered: bool,
    },
}

pub struct Keeper {
    pub index: usize,
    pub host: Host,
    pub dialer: Arc<Dialer>,
    pub silence_deadline: Duration,
    pub news: mpsc::UnboundedSender<(usize, News)>,
}

impl Keeper {
    /// `first` is a stream whose link the driver has already.
    pub async fn keep(self, first: Option<Streaming<FromWorker>>) {
        if let Some(replies) = first {
            self.listen(replies).await;
        }
        loop {
            let pause = match self.dial().await {
                Ok((link, replies)) => {
                    self.tell(News::Held(link.into()));
                    if self.listen(replies).await { Duration::ZERO } else { REFUSAL_INTERVAL }
                }
                Err(error) => {
                    let has_answered = !error.is::<dial::Unanswered>();
                    let (reason, is_gone) = (format!("{error:#}"), dial::is_gone(&error));
                    self.tell(News::Unreached { reason, is_gone, has_answered });
                    if has_answered { REFUSAL_INTERVAL } else { REDIAL_INTERVAL }
                }
            };
            tokio::time::sleep(pause).await;
        }
    }

    async fn dial(&self) -> anyhow::Result<Held> {
        let mut described = self.dialer.describe(&self.host, Duration::ZERO).await?;
        self.dialer.checks.admit(self.index, &mut described).await?;
        self.dialer.hold(self.index, described).await
    }

    /// Returns whether the worker said anything.
    async fn listen(&self, mut replies: Streaming<FromWorker>) -> bool {
        let mut has_spoken = false;
        let (reason, cleanly) = loop {
            match tokio::time::timeout(self.silence_deadline, replies.message()).await {
                Ok(Ok(Some(message))) => self.tell(News::Message(message)),
                Ok(Ok(None)) => break ("its worker hung up".into(), true),
                Ok(Err(status)) => {
                    break (
                        format!("its worker is gone ({})", coord_transport::root_cause(&status)),
                        false,
                    );
                }
                Err(_) => {
                    break (
                        format!("its host has been silent for {:?}", self.silence_deadline),
                        false,
                    );
                }
            }
            has_spoken = true;
        };
        self.tell(News::Lost { reason, cleanly });
        has_spoken
    }

    fn tell(&self, news: News) {
        if !matches!(news, News::Message(_)) {
            self.dialer.checks.set_held(self.index, matches!(news, News::Held(_)));
        }
        let _ = self.news.send((self.index, news));
    }
}
