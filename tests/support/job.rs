//! A job that trains until the test has seen enough, and is then compared with an undisturbed one.

use std::fs;

use serde_json::Value;

use super::{Running, Sandbox, assert_same_run, is_gone, wait_until};

/// No test lets this finish. The rate does not depend on the step count, so a job can be stopped at
/// any step and then given an end just after it.
pub const ENDLESS: &str = "--num_train_steps 100000000 --lr_scheduler fixed --num_warmup_steps 100 \
    --learning_rate 1e-3 --save_checkpoints_steps 100000000";

/// Its folder is `out`.
pub struct Job<'a> {
    sandbox: &'a Sandbox,
    flags: String,
    launch: Option<Running>,
}

impl<'a> Job<'a> {
    pub fn start(sandbox: &'a Sandbox, flags: &str) -> Self {
        let mut job =
            Self { sandbox, flags: format!("--output_dir out {ENDLESS} {flags}"), launch: None };
        job.launch_again("");
        job
    }

    pub fn launch_again(&mut self, flags: &str) {
        self.launch = Some(self.sandbox.start_launch(&format!("{} {flags}", self.flags)));
    }

    pub fn launch(&self) -> &Running {
        self.launch.as_ref().unwrap()
    }

    pub fn take_launch(&mut self) -> Running {
        self.launch.take().unwrap()
    }

    pub fn kill_coordinator(&mut self) {
        self.launch = None;
    }

    /// Of the last whole line of the metrics.
    pub fn last_step(&self) -> Value {
        let text = fs::read_to_string(self.sandbox.path("out/metrics.jsonl")).unwrap_or_default();
        let line = text.split_inclusive('\n').rfind(|line| line.ends_with('\n'));
        line.map_or(Value::Null, |line| serde_json::from_str(line).unwrap())
    }

    pub fn step(&self) -> u64 {
        self.last_step()["step"].as_u64().unwrap_or(0)
    }

    #[track_caller]
    pub fn wait_for(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        wait_until(what, || {
            self.launch.as_mut().unwrap().assert_running();
            condition(self)
        });
    }

    pub fn status(&self) -> Value {
        let bytes = fs::read(self.sandbox.path("out/status.json")).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    /// Waits until this many ranks, none of them `without`, have trained for some steps.
    /// Returns their process ids.
    #[track_caller]
    pub fn trains_on(&mut self, ranks: usize, without: &[u32]) -> Vec<u32> {
        let (mut pids, mut since) = (vec![], 0);
        self.wait_for("the ranks to train", |job| {
            let status = job.status();
            let listed = status["ranks"].as_array().into_iter().flatten();
            let now: Vec<_> =
                listed.filter_map(|rank| Some(rank["pid"].as_u64()? as u32)).collect();
            if now != pids || job.step() < since {
                (pids, since) = (now, job.step());
            }
            let is_right = pids.len() == ranks && !pids.iter().any(|pid| without.contains(pid));
            is_right && job.step() >= since + 3 && job.last_step()["world_size"] == ranks
        });
        pids
    }

    pub fn events(&self, kind: &str) -> Vec<Value> {
        let events = self.sandbox.json_lines("out/events.jsonl");
        events.into_iter().filter(|event| event["event"] == kind).collect()
    }

    /// Waits for an event whose reason has all the phrases.
    #[track_caller]
    pub fn await_event(&mut self, kind: &str, phrases: &[&str]) -> Value {
        let find = |job: &Self| {
            let fits = |event: &Value| {
                phrases.iter().all(|it| event["reason"].as_str().unwrap().contains(it))
            };
            job.events(kind).into_iter().find(fits)
        };
        self.wait_for(&format!("{kind} {phrases:?}"), |job| find(job).is_some());
        find(self).unwrap()
    }

    /// Stops the job, sees that nothing is left of it, and returns its metrics.
    #[track_caller]
    pub fn stop(&mut self) -> Vec<Value> {
        self.sandbox.coord("stop out").succeeds();
        self.take_launch().wait().succeeds();
        let status = self.sandbox.status("out");
        let pids =
            status["ranks"].as_array().unwrap().iter().map(|rank| rank["pid"].as_u64().unwrap());
        assert!(pids.into_iter().all(|pid| is_gone(pid as u32)));
        let (metrics, folder) = (self.sandbox.metrics("out"), self.sandbox.path("out"));
        let saved = coord_checkpoint::verify(&folder.join(format!("checkpoint-{}", metrics.len())));
        assert_eq!(status["step"], saved.unwrap());
        let hidden: Vec<_> =
            self.sandbox.list("out").into_iter().filter(|name| name.starts_with('.')).collect();
        assert_eq!(hidden, [".coord-lock", ".coord-page"]);
        metrics
    }

    fn undisturbed(&self, steps: usize, flags: &str) -> Vec<Value> {
        let flags = format!("--output_dir calm {ENDLESS} --num_train_steps {steps} {flags}");
        self.sandbox.launch(&flags).succeeds();
        self.sandbox.metrics("calm")
    }

    /// For a job whose rank count never changed. `flags` give the undisturbed job as many.
    #[track_caller]
    pub fn ends_with_the_same_bits(mut self, flags: &str) {
        let metrics = self.stop();
        assert_same_run(&metrics, &self.undisturbed(metrics.len(), flags), 0.0);
    }

    /// Rounding grows with the steps, so only the first hundred losses are compared.
    #[track_caller]
    pub fn ends_as_the_same_run(mut self) {
        let metrics = self.stop();
        let calm = self.undisturbed(metrics.len(), "");
        let digests = |steps: &[Value]| -> Vec<_> {
            steps.iter().map(|it| (it["step"].clone(), it["batch_digest"].clone())).collect()
        };
        assert!(digests(&metrics) == digests(&calm));
        let compared = metrics.len().min(100);
        assert_same_run(&metrics[..compared], &calm[..compared], 1e-3);
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        if let Some(launch) = self.launch.as_ref().filter(|_| std::thread::panicking()) {
            eprintln!("The launch said:\n{}", launch.stderr());
        }
    }
}
