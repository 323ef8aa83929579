//! Notices edits to the hosts file.

use std::path::PathBuf;
use std::time::Duration;

use super::Host;

type Reading = Result<Vec<Host>, String>;

pub struct HostsFile {
    path: PathBuf,
    in_force: Reading,
    last_reading: Reading,
}

impl HostsFile {
    /// Between calls of [`Self::change`].
    pub const READING_INTERVAL: Duration = Duration::from_millis(500);

    /// `None` for a pipe, which can be read only once.
    pub fn watch(path: PathBuf, hosts: &[Host]) -> Option<Self> {
        path.is_file().then(|| Self {
            path,
            in_force: Ok(hosts.into()),
            last_reading: Ok(hosts.into()),
        })
    }

    /// A change counts once it has been read twice, so that a file half written removes no host.
    pub fn change(&mut self) -> Option<Reading> {
        let reading = super::read(&self.path).map_err(|error| format!("{error:#}"));
        let is_steady = std::mem::replace(&mut self.last_reading, reading.clone()) == reading;
        (is_steady && reading != self.in_force).then(|| {
            self.in_force.clone_from(&reading);
            reading
        })
    }
}
