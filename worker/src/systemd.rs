//! Tells systemd how the worker is. Outside a `Type=notify` unit, nothing here has any effect.

use std::net::SocketAddr;

use sd_notify::NotifyState::{self, Ready, Status, Stopping, Watchdog};

/// Also starts to feed the watchdog, from the thread that serves, so that a hang of it is noticed.
pub fn note_ready(address: SocketAddr) {
    notify(&[Ready, Status(&format!("listening on {address}"))]);
    if let Some(deadline) = sd_notify::watchdog_enabled() {
        tokio::spawn(async move {
            loop {
                notify(&[Watchdog]);
                tokio::time::sleep(deadline / 4).await;
            }
        });
    }
}

pub fn note_stopping() {
    notify(&[Stopping, Status("waiting for the ranks to leave their job")]);
}

fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
