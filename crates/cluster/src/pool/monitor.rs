//! One task for each host, which passes on what its worker says and dials again when it is lost.

use std::sync::Arc;
use std::time::Duration;

use coord_proto::wire::FromWorker;
use coord_transport::root_cause;
use tokio::sync::mpsc;

use super::checks::Checks;
use super::dial::{Dialer, Link, Replies, Unanswered};
use crate::hosts::Host;

const REDIAL_INTERVAL: Duration = Duration::from_millis(500);
/// After a worker that answers has turned the job down, or been turned down.
const REFUSAL_INTERVAL: Duration = Duration::from_secs(2);

pub enum HostEvent {
    /// Its worker is held again, unless the link is dropped.
    Attached(Box<Link>),
    Message(FromWorker),
    /// The stream has ended. `cleanly` means that the worker closed it, with no rank left.
    Lost {
        reason: String,
        cleanly: bool,
    },
    /// An attempt to attach has failed. `is_gone` means that nothing listens on its port.
    Unavailable {
        reason: String,
        is_gone: bool,
        has_answered: bool,
    },
}

pub struct Monitor {
    pub index: usize,
    pub host: Host,
    pub dialer: Arc<Dialer>,
    pub checks: Arc<Checks>,
    pub heartbeat_timeout: Duration,
    pub events: mpsc::UnboundedSender<(usize, HostEvent)>,
}

impl Monitor {
    /// `first` is a stream whose link the pool has already.
    pub async fn run(self, first: Option<Replies>) {
        if let Some(replies) = first {
            self.listen(replies).await;
        }
        loop {
            let pause = match self.dial().await {
                Ok((link, replies)) => {
                    self.report(HostEvent::Attached(link.into()));
                    if self.listen(replies).await { Duration::ZERO } else { REFUSAL_INTERVAL }
                }
                Err(error) => {
                    let unanswered = error.downcast_ref::<Unanswered>();
                    self.report(HostEvent::Unavailable {
                        reason: format!("{error:#}"),
                        is_gone: unanswered.is_some_and(|it| it.is_gone),
                        has_answered: unanswered.is_none(),
                    });
                    if unanswered.is_some() { REDIAL_INTERVAL } else { REFUSAL_INTERVAL }
                }
            };
            tokio::time::sleep(pause).await;
        }
    }

    async fn dial(&self) -> anyhow::Result<(Link, Replies)> {
        let mut described = self.dialer.describe(&self.host, Duration::ZERO).await?;
        self.checks.admit(self.index, &mut described).await?;
        self.dialer.attach(self.index, &self.host, described).await
    }

    /// Returns whether the worker said anything.
    async fn listen(&self, mut replies: Replies) -> bool {
        let timeout = self.heartbeat_timeout;
        let mut has_spoken = false;
        let (reason, cleanly) = loop {
            match tokio::time::timeout(timeout, replies.message()).await {
                Ok(Ok(Some(message))) => self.report(HostEvent::Message(message)),
                Ok(Ok(None)) => break ("its worker hung up".into(), true),
                Ok(Err(error)) => {
                    break (format!("its worker is gone ({})", root_cause(&error)), false);
                }
                Err(_) => break (format!("its host has been silent for {timeout:?}"), false),
            }
            has_spoken = true;
        };
        self.report(HostEvent::Lost { reason, cleanly });
        has_spoken
    }

    fn report(&self, event: HostEvent) {
        if !matches!(event, HostEvent::Message(_)) {
            self.checks.set_held(self.index, matches!(event, HostEvent::Attached(_)));
        }
        let _ = self.events.send((self.index, event));
    }
}
