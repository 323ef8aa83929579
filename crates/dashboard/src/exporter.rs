//! The job's metrics for Prometheus.

use std::collections::BTreeMap;

use coord_folder::status::{RankStatus, State, Status, TimeSpent};
use coord_job::GpuStats;
use coord_telemetry::http::Document;
use coord_telemetry::prometheus::{Exposition, Labels};

use crate::history::View;

/// These are counted from zero, so that an alert sees the first one as an increase.
const EXPECTED_EVENTS: [&str; 13] = [
    "checkpoint",
    "checkpoint_failed",
    "coordinator_lost",
    "diverged",
    "loss",
    "low_disk",
    "recovered",
    "restarted",
    "rewound",
    "set_aside",
    "skipped",
    "slow",
    "thinned",
];

pub fn metrics(view: &View<'_>) -> Document {
    let mut out = Exposition::new("coord");
    describe_job(&mut out, view);
    describe_training(&mut out, view);
    describe_ranks(&mut out, &view.status);
    out.finish()
}

fn describe_job(out: &mut Exposition, view: &View<'_>) {
    let status = &view.status;
    out.gauges("job_info", "The job's folder.", [(vec![("name", view.name.clone())], 1.0)]);
    let states = [State::Starting, State::Running, State::Waiting]
        .map(|state| (vec![("state", state.to_string())], f64::from(state == status.state)));
    out.gauges("job_state", "1 for the state that the job is in.", states);
    out.gauge("generation", "Rises whenever the ranks regroup.", status.generation as f64);
    let mut counts: BTreeMap<_, _> = EXPECTED_EVENTS.map(|kind| (kind, 0)).into();
    counts.extend(view.events.counts());
    let counts = counts.into_iter().map(|(kind, n)| (vec![("event", kind.into())], n as f64));
    out.counters("events", "Events over all launches of the job.", counts);
}

fn describe_training(out: &mut Exposition, view: &View<'_>) {
    if view.status.last_step == 0 {
        return;
    }
    out.gauge("step", "The last step that has ended.", view.status.step as f64);
    out.gauge("target_step", "The step at which the job is done.", view.status.last_step as f64);
    let saved = view.events.newest("checkpoint").map(|mark| mark.step as f64);
    out.gauge("checkpoint_step", "The step of the newest checkpoint.", saved);
    out.gauge("trained_tokens", "Tokens in all steps so far.", view.steps.totals().tokens as f64);
    if let Some(step) = view.steps.newest {
        out.gauge("step_timestamp_seconds", "When the last step ended.", step.time);
        out.gauge("loss", "The last step's loss.", step.loss.unwrap_or(f64::NAN));
        out.gauge("learning_rate", "The last step's learning rate.", step.learning_rate);
        let norm = step.grad_norm.unwrap_or(f64::NAN);
        out.gauge("gradient_norm", "The last step's gradient norm, before clipping.", norm);
    }
    out.gauge("evaluation_loss", "The loss of the last evaluation.", view.evaluations.newest_loss);
    out.gauge("remaining_seconds", "The estimate of the time left.", view.status.seconds_left);
    let spent = view.status.time_spent.iter().flat_map(TimeSpent::parts);
    let spent =
        spent.map(|(activity, seconds)| (vec![("activity", activity.to_string())], seconds));
    out.gauges("spent_seconds", "Wall time over all launches.", spent);
    if let Some(speed) = view.status.speed {
        out.gauge("tokens_per_second", "Recent throughput.", speed.tokens_per_second);
        out.gauge("step_seconds", "The mean time of recent steps.", speed.step_seconds);
        out.gauge(
            "model_flops_per_second",
            "Recent model FLOPs, on all ranks.",
            speed.model_flops_per_second,
        );
        out.gauge("model_flops_utilization", "That as a share of the cards' peak.", speed.mfu);
    }
}

fn describe_ranks(out: &mut Exposition, status: &Status) {
    let identity =
        |rank: &RankStatus| vec![("rank", rank.rank.to_string()), ("host", rank.host.clone())];
    let whereabouts = |rank: &RankStatus| -> Labels {
        let mut labels = identity(rank);
        labels.push(("device", rank.device.clone()));
        labels.extend(rank.device_name.clone().map(|name| ("device_name", name)));
        labels.extend(rank.machine.clone().map(|name| ("machine", name)));
        labels
    };
    let ranks = || status.ranks.iter();
    out.gauge("ranks", "Ranks in the job now.", status.ranks.len() as f64);
    out.gauge("idle_hosts", "Listed hosts that have no rank.", status.idle_hosts.len() as f64);
    out.gauges("rank_info", "Where each rank runs.", ranks().map(|it| (whereabouts(it), 1.0)));
    let times = ranks().filter_map(|rank| Some((identity(rank), rank.step_seconds?)));
    out.gauges("rank_step_seconds", "A rank's time for a step, without its waiting.", times);
    let stragglers = ranks().map(|rank| (identity(rank), f64::from(rank.straggler)));
    out.gauges("rank_straggler", "1 for a rank that keeps the others waiting.", stragglers);
    for (name, help, value) in GpuStats::GAUGES {
        let sample = |rank: &RankStatus| Some((identity(rank), value(rank.gpu.as_ref()?)?));
        out.gauges(&format!("rank_{name}"), help, ranks().filter_map(sample));
    }
}
