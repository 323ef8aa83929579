//! Runs a script on a host through the user's own `ssh`.

use anyhow::{Context, Result, bail};
use tokio::process::Command;

use super::{Script, Session};

/// A command line to use in place of `ssh`. It is no flag, so that no settings file can run one.
const COMMAND_VARIABLE: &str = "COORD_SSH";
/// ssh takes an option's first value, so those in [`COMMAND_VARIABLE`] win.
const OPTIONS: [&str; 5] = [
    "-T",
    "-oBatchMode=yes",
    "-oConnectTimeout=20",
    "-oServerAliveInterval=15",
    "-oClearAllForwardings=yes",
];
/// The status by which ssh tells its own failures from those of the remote command.
const SSH_FAILED: i32 = 255;

/// The remote command. It is read by the user's login shell, and means the same in all of them.
pub const USERS_SHELL: &str = "exec sh";

#[derive(Clone)]
pub struct Ssh {
    program: String,
    arguments: Vec<String>,
}

impl Ssh {
    pub fn from_environment() -> Result<Self> {
        anyhow::ensure!(
            cfg!(unix),
            "coord copies itself to the hosts through ssh, and this one is for Windows. Run it under WSL2"
        );
        let line = std::env::var_os(COMMAND_VARIABLE).filter(|line| !line.is_empty());
        let line = line.unwrap_or_else(|| "ssh".into());
        let words = line.to_str().and_then(shlex::split).unwrap_or_default();
        let (program, arguments) = words.split_first().with_context(|| {
            format!(
                "cannot read {COMMAND_VARIABLE}={line:?}. Write a command, such as 'ssh -p 2222'"
            )
        })?;
        Ok(Self { program: program.clone(), arguments: arguments.into() })
    }

    /// Returns what the script says when it is done, and the session, in which it may go on.
    pub async fn run(
        &self,
        host: &str,
        shell: &'static str,
        script: &Script,
    ) -> Result<(String, Session)> {
        let mut session = Session::start(self.command(host, shell))?;
        match script.run(&mut session).await {
            Ok(outcome) => Ok((outcome, session)),
            Err(error) if session.status().and_then(|it| it.code()) == Some(SSH_FAILED) => {
                bail!(
                    "{error:#}\n  Make `ssh {host} true` work without a question, with a key or an agent"
                )
            }
            Err(error) => Err(error),
        }
    }

    fn command(&self, host: &str, shell: &'static str) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).args(OPTIONS).args(["--", host, shell]);
        command
    }
}
