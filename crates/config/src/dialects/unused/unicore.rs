//! The flags of `unicore-train` that do not translate.

use super::{Unused, ignored, refused};

pub const UNUSED: &[Unused] = &[
    ignored("num-workers= data-buffer-size=", "each rank reads ahead by itself"),
    ignored(
        "ddp-backend= distributed-backend= bucket-cap-mb= find-unused-parameters fast-stat-sync
        broadcast-buffers all-gather-list-size= allreduce-fp32-grad fp16-no-flatten-grads",
        "coord sums the gradients itself, in f32",
    ),
    ignored(
        "distributed-rank= distributed-init-method= distributed-port= distributed-no-spawn
        device-id= local_rank= nprocs-per-node=",
        "coord starts the ranks itself, from --nodes or --ranks",
    ),
    ignored(
        "fix-batches-to-gpus required-batch-size-multiple=",
        "every batch is whole, and the same on any number of ranks",
    ),
    ignored("skip-invalid-size-inputs-valid-test", "a long text is cut to fit"),
    ignored("fixed-validation-seed=", "every evaluation uses the same masks"),
    ignored(
        "no-progress-bar",
        "a bar is drawn only on a terminal, and not with the log format plain",
    ),
    ignored("wandb-project= wandb-name=", "metrics go to metrics.jsonl and TensorBoard"),
    ignored(
        "fp16-scale-tolerance= min-loss-scale= threshold-loss-scale=",
        "a step that overflows is computed again at half the scale",
    ),
    ignored("empty-cache-freq= suppress-crashes", "it controls PyTorch"),
    ignored("pooler-activation-fn= pooler-dropout=", "pre-training uses no pooler"),
    ignored("tmp-save-dir=", "a checkpoint is written inside the job's folder"),
    ignored(
        "no-last-checkpoints no-save-optimizer-state checkpoint-suffix=",
        "every checkpoint is a folder checkpoint-STEP, from which the job can resume",
    ),
    ignored(
        "best-checkpoint-metric= maximize-best-checkpoint-metric keep-best-checkpoints=",
        "--keep_best_checkpoint keeps the one with the lowest held-out loss",
    ),
    ignored("reset-meters", "no averages are carried between steps"),
    ignored("lr-shrink=", "it needs --force-anneal or another schedule"),
    refused("bf16-sr", "weights are kept in f32, and never rounded at random"),
    refused(
        "ema-decay=-1 validate-with-ema load-from-ema",
        "no moving average of the weights is kept",
    ),
    refused("per-sample-clip-norm=0", "only the whole batch's gradient is clipped"),
    refused("curriculum=0", "every epoch is shuffled"),
    refused("validate-after-updates=0", "checkpoints and evaluations start with the job"),
    refused(
        "patience=-1 stop-min-lr=-1 stop-time-hours=0",
        "a job ends at its last step, or at coord stop",
    ),
    refused(
        "restore-file=checkpoint_last.pt reset-dataloader reset-lr-scheduler reset-optimizer
        optimizer-overrides={}",
        "a job resumes whole from its own folder, and --finetune-from-model starts a new one from weights",
    ),
    refused(
        "momentum= adadelta-rho= adadelta-eps= anneal-eps",
        "the optimizers are Adam, LAMB and Muon",
    ),
    refused(
        "force-anneal= fa= warmup-init-lr= min-lr= max-lr= t-mult= lr-period-updates= decay-ratio=
        decay-steps= stair-decay lr-threshold= warmup-steps= hold-steps= init-lr-scale=
        final-lr-scale= shrink-min",
        "of Uni-Core's schedules there are polynomial_decay and fixed, without annealing",
    ),
];
