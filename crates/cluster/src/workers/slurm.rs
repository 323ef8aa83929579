//! The nodes of the Slurm allocation that this program runs in, and how to start a worker on one.

use std::collections::HashMap;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

const ANSWER_DEADLINE: Duration = Duration::from_secs(60);
/// Steps from this number up are Slurm's own, such as a batch script or the shell of `salloc`.
const FIRST_SPECIAL_STEP: u64 = 0xffff_fff0;
/// srun takes these from the allocation as requests for each task or for the whole step. A worker's
/// step wants all that the job has on one node.
const PER_TASK_VARIABLES: [&str; 16] = [
    "SLURM_CPUS_PER_GPU",
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPU_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_LABELIO",
    "SLURM_NTASKS_PER_CORE",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
];

pub struct Node {
    pub name: String,
    /// Its `NodeAddr`, which may differ from its name.
    pub address: String,
    /// How many of its GPUs the job has.
    gpus: u32,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The allocation's nodes in Slurm's notation. `None` outside one, and if it is just this machine.
pub fn allocation() -> Result<Option<String>> {
    let Some(nodes) = variable("SLURM_JOB_ID").and(variable("SLURM_JOB_NODELIST")) else {
        return Ok(None);
    };
    let number = |name| variable(name).and_then(|value| value.parse::<u64>().ok());
    let is_in_step = number("SLURM_STEP_ID").is_some_and(|step| step < FIRST_SPECIAL_STEP);
    ensure!(
        !is_in_step || number("SLURM_STEP_NUM_TASKS").unwrap_or(1) == 1,
        "srun has started several copies of coord. Run it once, without srun: it starts its own \
         workers on every node. For a job in each task, add --slurm=False"
    );
    Ok((variable("SLURMD_NODENAME").as_ref() != Some(&nodes)).then_some(nodes))
}

pub async fn nodes(list: &str) -> Result<Vec<Node>> {
    let names = spell_out(list).await.context(
        "cannot list the nodes of the Slurm allocation. To use this machine alone, add --slurm=False",
    )?;
    // A site may hide its nodes' details, and then their names have to do.
    let chosen = format!("--nodes={list}");
    let details = ask("sinfo", &["--all", "--noheader", "--Node", "--format=%N %o", &chosen]).await;
    let details = details.unwrap_or_default();
    let addresses: HashMap<_, _> = details.lines().filter_map(|it| it.split_once(' ')).collect();
    let gpus = gpus_by_node().await.context("cannot ask Slurm for the allocation's GPUs")?;
    let node = |name: String| Node {
        address: addresses.get(&*name).unwrap_or(&&*name).trim().to_ascii_lowercase(),
        gpus: gpus.get(&name).copied().unwrap_or(0),
        name,
    };
    let nodes: Vec<_> = names.into_iter().map(node).collect();
    ensure!(!nodes.is_empty(), "SLURM_JOB_NODELIST={list} names no node");
    Ok(nodes)
}

async fn spell_out(list: &str) -> Result<Vec<String>> {
    let names = ask("scontrol", &["show", "hostnames", list]).await?;
    Ok(names.split_whitespace().map(String::from).collect())
}

async fn gpus_by_node() -> Result<HashMap<String, u32>> {
    let id = variable("SLURM_JOB_ID").unwrap_or_default();
    let records = ask("scontrol", &["--details", "show", "job", &id]).await?;
    // The id of an array's last task also names the others.
    let ours =
        records.split("\n\n").find(|it| it.trim_start().starts_with(&format!("JobId={id} ")));
    let mut gpus = HashMap::new();
    for (list, count) in ours.unwrap_or(&records).lines().filter_map(gpus_in_line) {
        gpus.extend(spell_out(list).await?.into_iter().map(|name| (name, count)));
    }
    Ok(gpus)
}

/// Reads `Nodes=gpu[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:2(IDX:0,2),nic:1`.
fn gpus_in_line(line: &str) -> Option<(&str, u32)> {
    let field = |key| line.split_whitespace().find_map(|word| word.strip_prefix(key));
    let count = |resource: &str| -> Option<u32> {
        resource.strip_prefix("gpu:")?.split('(').next()?.rsplit(':').next()?.parse().ok()
    };
    Some((field("Nodes=")?, field("GRES=")?.split(',').filter_map(count).sum()))
}

async fn ask(program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(program);
    let asking = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(ANSWER_DEADLINE, asking)
        .await
        .with_context(|| format!("{program} did not answer within {ANSWER_DEADLINE:?}"))?
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Runs this executable on `node`. Each node has a step of its own, so that it fails alone.
pub fn srun(node: &Node) -> Result<Command> {
    let mut command = Command::new("srun");
    command.args(["--nodes=1", "--ntasks=1", "--whole", "--overlap", "--cpu-bind=none"]);
    command.args(["--mpi=none", "--export=ALL", "--job-name=coord-worker"]);
    // A step that names no GPUs takes over the job's request, such as one GPU for each task.
    command.args((node.gpus > 0).then(|| format!("--gpus={}", node.gpus)));
    command.arg(format!("--nodelist={}", node.name)).arg(std::env::current_exe()?);
    for name in PER_TASK_VARIABLES {
        command.env_remove(name);
    }
    Ok(command)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_gpus_of_every_type_and_nothing_else() {
        let count = |gres| gpus_in_line(&format!("  Nodes=n[1,3] Mem=0 GRES={gres}")).unwrap().1;
        assert_eq!(count("gpu:4(IDX:0-3)"), 4);
        assert_eq!(count("gpu:a100:2(IDX:0,2),nic:3(CNT:3),gpu:1g.5gb:1(IDX:5)"), 3);
        assert_eq!(count(""), 0);
        assert_eq!(gpus_in_line("   NumNodes=2 JOB_GRES=gpu:8"), None);
    }
}
