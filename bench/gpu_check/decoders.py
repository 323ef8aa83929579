"""The correctness check's decoders: against PyTorch, against the CPU, and on a long record."""

from dataclasses import replace
from pathlib import Path

from .models import LLAMA_8B, QWEN3, SMALL_DECODER, TINY_DECODER, Decoder
from .parity import Parity
from .processes import Failure
from .session import Metrics, json_lines, metrics_of, options
from .training import Jobs, agree

LONGEST = 32768


class DecoderParity(Parity):
    def __init__(self, jobs: Jobs) -> None:
        small = jobs.session.flags.small
        self.model, self.length = (SMALL_DECODER, 40) if small else (TINY_DECODER, 512)
        self.tokens = (2 if small else 8) * self.length
        self.schedule = {"num_train_steps": 2 if small else 10, "learning_rate": 1e-3}
        optimizer = {
            "optimizer": "adamw",
            "lr_scheduler": "cosine",
            "num_warmup_steps": 0,
            "adam_betas": "(0.9,0.95)",
            "adam_eps": 1e-6,
            "weight_decay": 0,
        }
        super().__init__(jobs, {**optimizer, **self.schedule})

    def shards(self) -> Path:
        return self.jobs.inputs.packed_shards(self.length, self.tokens)

    def train_peer(self, shards: Path) -> Metrics:
        inputs = self.jobs.inputs
        # Some queries see less than their whole document.
        window = {"use_sliding_window": True, "sliding_window": self.length // 5}
        config = inputs.config(self.model, **window, max_window_layers=self.model.layers - 1)
        flags = {"shards": shards, "config": config, "save_to": self.start, **self.schedule}
        flags["end_token"] = inputs.end_token(shards)
        with self.jobs.session.peer("decoder_parity", 0.25, **flags) as peer:
            return json_lines(peer.finish())


def job(jobs: Jobs, model: Decoder, length: int) -> list[str]:
    """One record a step, of the `model`'s first two layers."""
    if jobs.session.flags.small:
        model, length = SMALL_DECODER, 40
    return options(
        input_file=jobs.inputs.packed_shards(length, 6 * length),
        bert_config_file=jobs.inputs.config(replace(model, layers=min(model.layers, 2))),
        train_batch_size=1,
        learning_rate=1e-4,
        num_warmup_steps=0,
        num_train_steps=100,
    )


def at_full_size(jobs: Jobs) -> str:
    words = job(jobs, QWEN3, 1024)
    on_gpu = jobs.session.first_steps(2, [*words, f"--device={jobs.session.device}", "--ranks=1"])
    on_cpu = jobs.session.first_steps(2, [*words, "--device=cpu", "--ranks=1"])
    return f"{agree(on_gpu, on_cpu, 2e-2)}, {agree(on_gpu[:1], on_cpu[:1], 2e-2, 'grad_norm')}"


def long_record(jobs: Jobs) -> str:
    """The job's own check runs at this length too, and must turn no fast path off."""
    session = jobs.session
    # The vocabulary's weights would take most of the time, and other checks have them.
    words = job(jobs, replace(LLAMA_8B, vocabulary=8192), LONGEST)
    words += ["--device=cuda", "--ranks=1", "--attend_across_documents"]
    with session.launch(words) as (process, folder):
        process.wait_until(lambda: len(metrics_of(folder)) >= 2, "step 2")
        if "plain kernels in place of" in process.stderr.read_text(errors="replace"):
            raise process.failure("turned a fast path off")
    steps = metrics_of(folder)[:2]
    if not all(step["loss"] and step["grad_norm"] for step in steps):
        raise Failure("the loss or the gradient is not finite")
    tokens = max(step["tokens"] for step in steps)
    if tokens < LONGEST and not session.flags.small:
        raise Failure(f"the longer record had only {tokens} tokens")
    return f"{tokens} tokens"
