"""The peer for sharding: BERT under torchrun with FSDP2 and Gloo, resuming from its last checkpoint.

Rank 0 appends a JSON line to `metrics.jsonl` for each step.
"""

import argparse
from pathlib import Path

import pytorch_bert
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchrun_bert import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--arch", required=True)
    parser.add_argument("--train_batch_size", type=int, required=True)
    parser.add_argument("--save_checkpoints_steps", type=int, required=True)
    parser.add_argument("--setup", choices=["masked", "compiled"], default="masked")
    flags = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = pytorch_bert.build(flags.arch)
    # FSDP sees only the work that goes through `forward`.
    model.forward = lambda *batch: sum(pytorch_bert.masked_losses(model, *batch))
    for layer in model.bert.encoder.layer:
        if flags.setup == "compiled":
            layer.compile(dynamic=False)
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-6, fused=True)

    def state() -> dict[str, object]:
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))

    # A checkpoint's metadata is written last.
    saved = flags.output_dir.glob("checkpoint-*/.metadata")
    done = max((int(it.parent.name.split("-")[1]) for it in saved), default=0)
    if done:
        loaded = state()
        dcp.load(loaded, checkpoint_id=flags.output_dir / f"checkpoint-{done}")
        weights, moments = loaded.values()
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    for step in train(model, optimizer, flags, done):
        if step % flags.save_checkpoints_steps == 0:
            dcp.save(state(), checkpoint_id=flags.output_dir / f"checkpoint-{step}")


if __name__ == "__main__":
    main()
