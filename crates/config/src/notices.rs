//! What a pure function has to tell the user. Its caller does the logging.

#[derive(Default)]
pub struct Notices(Vec<Notice>);

enum Notice {
    Info(String),
    Warning(String),
}

impl Notices {
    /// Logs the notices of `work`, also if it ends in an error.
    pub fn logged<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        let mut notices = Self::default();
        let result = work(&mut notices);
        for notice in notices.0 {
            match notice {
                Notice::Info(text) => tracing::info!("{text}"),
                Notice::Warning(text) => tracing::warn!("{text}"),
            }
        }
        result
    }

    pub(crate) fn info(&mut self, text: impl Into<String>) {
        self.0.push(Notice::Info(text.into()));
    }

    pub(crate) fn warn(&mut self, text: impl Into<String>) {
        self.0.push(Notice::Warning(text.into()));
    }

    pub(crate) fn ignored(&mut self, flag: &str, why: &str) {
        self.info(format!("notice: {flag} is ignored: {why}"));
    }
}

/// Says at once that a flag has no effect.
pub fn log_ignored(flag: &str, why: &str) {
    Notices::logged(|notices| notices.ignored(flag, why));
}
