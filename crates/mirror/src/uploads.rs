//! The thread that uploads while the job runs, and waits out the bucket's outages.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;
use coord_folder::STOP_FILE;
use coord_store::Unavailable;
use tokio::sync::oneshot;

use crate::owner::TakenOver;
use crate::push::Pusher;

const LOOK_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How long a job that has ended waits out an outage, and how often it tries after other errors.
const LAST_OUTAGE: Duration = Duration::from_secs(600);
const LAST_TRIES: u32 = 3;

pub struct Uploads {
    end: mpsc::Sender<()>,
    outcome: oneshot::Receiver<Result<()>>,
}

impl Uploads {
    pub fn start(mut pusher: Pusher) -> Result<Self> {
        let (end, ending) = mpsc::channel();
        let (done, outcome) = oneshot::channel();
        std::thread::Builder::new().name("mirror".into()).spawn(move || {
            push_until(&mut pusher, &ending);
            let _ = done.send(insist_on_the_rest(&mut pusher));
        })?;
        Ok(Self { end, outcome })
    }

    pub async fn finish(self) -> Result<()> {
        drop(self.end);
        self.outcome.await?
    }
}

fn push_until(pusher: &mut Pusher, ending: &mpsc::Receiver<()>) {
    let pause = |is_failing| if is_failing { RETRY_INTERVAL } else { LOOK_INTERVAL };
    let mut is_failing = false;
    while ending.recv_timeout(pause(is_failing)) == Err(RecvTimeoutError::Timeout) {
        let pushed = pusher.push_changes();
        match &pushed {
            Err(error) if error.is::<TakenOver>() => {
                tracing::warn!("{error}, so this one stops");
                let _ = std::fs::write(pusher.place.folder.join(STOP_FILE), "");
                // Its outcome is asked for, and told, once the job has ended.
                let _ = ending.recv();
            }
            Err(error) if !is_failing => {
                tracing::warn!("{error:#}. The job goes on, and is uploaded once it can be");
            }
            _ => {}
        }
        is_failing = pushed.is_err();
    }
}

fn insist_on_the_rest(pusher: &mut Pusher) -> Result<()> {
    let started = Instant::now();
    let mut tries = 1..LAST_TRIES;
    loop {
        match pusher.push_the_rest() {
            Err(error) if error.is::<TakenOver>() => return Err(error),
            Err(error) if error.is::<Unavailable>() && started.elapsed() < LAST_OUTAGE => {}
            Err(error) if !error.is::<Unavailable>() && tries.next().is_some() => {}
            outcome => return outcome,
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}
