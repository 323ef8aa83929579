//! NCCL's settings for a rank. The worker's own variables come first, then the launch's, then NCCL's
//! files, and our defaults last. NCCL takes from its files only what no variable has set, so we
//! must read them before we set a default.

use std::collections::HashMap;
use std::path::PathBuf;
use std::{env, fs};

use coord_doctor::network::NCCL_FILE;

pub struct NcclSettings {
    /// The launch's variables that the worker does not have itself.
    sent: HashMap<String, String>,
    /// The text of NCCL's files, in the order in which it reads them.
    files: String,
}

impl NcclSettings {
    pub fn read(mut sent: HashMap<String, String>) -> Self {
        sent.retain(|name, _| name.starts_with("NCCL_") && env::var_os(name).is_none());
        let mut settings = Self { sent, files: String::new() };
        let named = settings.variable(NCCL_FILE).filter(|path| !path.is_empty());
        let users = named.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
        // Reading a pipe or a device might never end.
        for file in users.into_iter().chain(["/etc/nccl.conf".into()]).filter(|it| it.is_file()) {
            settings.files += &String::from_utf8_lossy(&fs::read(file).unwrap_or_default());
            settings.files.push('\n');
        }
        settings
    }

    fn variable(&self, name: &str) -> Option<String> {
        let own = env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        own.or_else(|| self.sent.get(name).cloned())
    }

    /// NCCL trims no spaces, and the first line wins.
    pub fn on_file(&self, name: &str) -> Option<String> {
        let mut lines = self.files.lines();
        lines.find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.into()))
    }

    fn chosen(&self, name: &str) -> Option<String> {
        self.variable(name).or_else(|| self.on_file(name))
    }

    /// What to set on top of the worker's own variables.
    pub fn variables(&self) -> HashMap<String, String> {
        let mut defaults = vec![("NCCL_DEBUG", "WARN")];
        let algorithms = self.chosen("NCCL_ALGO").unwrap_or_default().to_ascii_lowercase();
        let asks_for_nvls = |list: &str| list.contains("nvls") && !list.contains('^');
        if !algorithms.split(';').any(asks_for_nvls) {
            // An NVSwitch adds in no fixed order. NCCL_ALGO=^NVLS would still allow NVLSTree.
            defaults.push(("NCCL_NVLS_ENABLE", "0"));
        }
        defaults.retain(|(name, _)| self.chosen(name).is_none());
        let defaults = defaults.into_iter().map(|(name, value)| (name.into(), value.into()));
        defaults.chain(self.sent.clone()).collect()
    }

    /// A line for each of the user's values that a rank cannot have.
    pub fn overridden(&self) -> impl Iterator<Item = String> {
        coord_nvidia::FIXED_VARIABLES.into_iter().filter_map(|(name, fixed, why)| {
            let value = self.chosen(name).filter(|value| value != fixed)?;
            Some(format!("{name}={value} is ignored, since {why}"))
        })
    }
}

#[test]
fn a_file_is_read_as_nccl_reads_it() {
    let files = "#NCCL_A=a\nNCCL_A =b\nNCCL_A==c,d\r\nNCCL_A=e".into();
    let settings = NcclSettings { sent: HashMap::new(), files };
    assert_eq!(settings.on_file("NCCL_A").unwrap(), "=c,d");
    assert_eq!(settings.on_file("NCCL_B"), None);
}

#[test]
fn a_device_is_not_read_as_a_file_of_settings() {
    let settings = NcclSettings::read([(NCCL_FILE.into(), "/dev/urandom".into())].into());
    assert!(!settings.files.contains(char::REPLACEMENT_CHARACTER));
}
