//! `coord deploy`: installs the worker as a systemd service on every host, through ssh.

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coord_job::OrRefuse;
use coord_transport::{Keys, Role};
use futures_util::StreamExt;

use crate::doctor::{self, Examination};
use crate::hosts::{self, Host};
use crate::remote::{self, Item, Script, Ssh, USERS_SHELL};

const INSTALL: &str = concat!(include_str!("places.sh"), include_str!("install.sh"));
const UNDO: &str = concat!(include_str!("places.sh"), include_str!("undo.sh"));
const ROOTS_SHELL: &str = concat!(
    r#"exec sh -c 'test "$(id -u)" = 0 && exec sh; sudo -n true && exec sudo -n sh; "#,
    r#"echo "Log in as root, allow sudo without a password, or add --user" >&2; exit 1'"#
);
/// Longer than the units allow a worker to drain.
const HOST_DEADLINE: Duration = Duration::from_secs(30 * 60);
/// A driver may be slow to answer its first caller.
const DOCTORS_PATIENCE: Duration = Duration::from_secs(60);

pub struct DeployOptions {
    pub hosts_file: PathBuf,
    /// `None` takes the user's own.
    pub keys: Option<PathBuf>,
    /// `None` takes the coord-worker beside this program.
    pub worker: Option<PathBuf>,
    /// The service is the user's own, and needs no root.
    pub user: bool,
    pub cpu_slots: Option<u32>,
    pub hosts_at_once: usize,
    pub undo: bool,
    /// These two are files of `deploy/`: the service's unit, and the script that makes its account.
    pub unit: &'static str,
    pub account_script: &'static str,
}

struct Deployment<'a> {
    options: &'a DeployOptions,
    hosts: Vec<Host>,
    ssh: Ssh,
    script: Script,
    /// `None` for an undo.
    keys_folder: Option<PathBuf>,
}

pub fn run(options: &DeployOptions) -> Result<()> {
    let deployment = Deployment::plan(options).or_refuse()?;
    coord_os::runtime::block_on(async {
        deployment.carry_out().await?;
        let Some(keys) = &deployment.keys_folder else { return Ok(()) };
        let examination = Examination { patience: DOCTORS_PATIENCE, ..Examination::default() };
        let report = doctor::examine(&deployment.hosts, keys, examination).await?;
        doctor::print(&report, false)
    })
}

impl<'a> Deployment<'a> {
    fn plan(options: &'a DeployOptions) -> Result<Self> {
        let hosts = hosts::read(&options.hosts_file)?;
        let ssh = Ssh::from_environment()?;
        let mut names = HashSet::new();
        for Host { name, .. } in &hosts {
            ensure!(
                names.insert(name),
                "{} has {name} with two ports, but a host runs one service. Keep one",
                options.hosts_file.display()
            );
        }
        let text = if options.undo { UNDO } else { &[options.account_script, INSTALL].concat() };
        let mut script = Script::new(text)
            .with("scope", Item::value(if options.user { "user" } else { "system" }));
        let mut keys_folder = None;
        if !options.undo {
            let folder =
                options.keys.clone().map_or_else(coord_transport::ensure_default_keys, Ok)?;
            script = with_files(script, options, &folder)?;
            keys_folder = Some(folder);
        }
        Ok(Self { options, hosts, ssh, script, keys_folder })
    }

    async fn carry_out(&self) -> Result<()> {
        let visits = futures_util::stream::iter(&self.hosts).map(|host| async move {
            let outcome = tokio::time::timeout(HOST_DEADLINE, self.visit(host)).await;
            (host, outcome.with_context(|| format!("not done after {HOST_DEADLINE:?}")).flatten())
        });
        let mut visits = visits.buffer_unordered(self.options.hosts_at_once);
        let mut failures = vec![];
        while let Some((host, outcome)) = visits.next().await {
            match outcome {
                Ok(outcome) => writeln!(coord_telemetry::output::Stdout, "{host}: {outcome}")?,
                Err(error) => failures.push(format!("{host}: {error:#}")),
            }
        }
        ensure!(
            failures.is_empty(),
            "{}\n{} of {} hosts failed. Mend them, and run this again",
            failures.join("\n"),
            failures.len(),
            self.hosts.len()
        );
        Ok(())
    }

    async fn visit(&self, host: &Host) -> Result<String> {
        let mut script = self.script.clone();
        if !self.options.undo {
            let listen = remote::listen_address(host).await?;
            let offer = self.options.cpu_slots.map(|slots| format!("--cpu_slots={slots}"));
            let offer = offer.unwrap_or_default();
            let settings = format!("COORD_LISTEN={listen}\nCOORD_OFFER={offer}\n");
            script = script.with("settings", Item::file(settings));
        }
        let shell = if self.options.user { USERS_SHELL } else { ROOTS_SHELL };
        let (outcome, mut session) = self.ssh.run(&host.name, shell, &script).await?;
        session.close_input();
        session.wait().await;
        Ok(outcome)
    }
}

fn with_files(script: Script, options: &DeployOptions, keys_folder: &Path) -> Result<Script> {
    let program = match &options.worker {
        Some(program) => program.clone(),
        None => std::env::current_exe()?.with_file_name("coord-worker"),
    };
    let program = Item::read(&program).context("give --worker the coord-worker to install")?;
    let unit = Item::file(unit(options, program.checksum()));
    let keys = Keys::load(keys_folder, Role::Worker)?;
    let script = script.with("program", program).with("unit", unit);
    let files = keys.files(Role::Worker).into_iter();
    Ok(files.fold(script, |script, (name, text)| script.with(name, Item::file(text))))
}

/// The shipped unit, for the program in the folder that install.sh names by its checksum.
fn unit(options: &DeployOptions, build: &str) -> String {
    let (builds, condition) = match options.user {
        // Every machine that mounts the home folder sees the unit, and only ours may run it.
        true => ("%h/.local/lib/coord", "%h/.config/coord/deploy-%H.env"),
        false => ("/usr/local/lib/coord", "/etc/coord/deploy.env"),
    };
    options
        .unit
        .replace("coord-worker --listen", &format!("{builds}/{build}/coord-worker --listen"))
        .replace("\n[Service]", &format!("ConditionPathExists={condition}\n\n[Service]"))
}
