//! This machine's name, and the user's own folders on it.

use std::path::PathBuf;

/// Empty if the system gives none.
pub fn host_name() -> String {
    sysinfo::System::host_name().unwrap_or_default()
}

/// Where programs keep what they can make again. `None` without a home folder.
pub fn cache_folder() -> Option<PathBuf> {
    base_folder("XDG_CACHE_HOME", ".cache")
}

/// Where programs keep their settings.
pub fn config_folder() -> Option<PathBuf> {
    base_folder("XDG_CONFIG_HOME", ".config")
}

/// Where programs keep what must outlast them.
pub fn state_folder() -> Option<PathBuf> {
    base_folder("XDG_STATE_HOME", ".local/state")
}

/// The XDG specification says that a relative path in its variables is to be ignored.
fn base_folder(variable: &str, within_home: &str) -> Option<PathBuf> {
    let named = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    named.or_else(|| Some(std::env::home_dir()?.join(within_home)))
}
