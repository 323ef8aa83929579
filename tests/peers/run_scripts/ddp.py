"""An ordinary DistributedDataParallel script, which knows nothing of its launcher."""

import json
import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn

distributed.init_process_group("gloo")
rank = distributed.get_rank()
torch.manual_seed(rank)
layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
model = nn.parallel.DistributedDataParallel(layers)
losses = []
for _ in range(20):
    inputs = torch.randn(32, 8)
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
    model.zero_grad()
    loss.backward()
    for parameter in model.parameters():
        parameter.data -= 0.05 * parameter.grad
    losses.append(loss.item())
weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
Path(f"{sys.argv[1]}-{rank}.json").write_text(json.dumps({"losses": losses, "weights": weights}))
distributed.barrier()
distributed.destroy_process_group()
# Gloo's threads outlive the group, and abort the process if they free a tensor while Python
# shuts down. Leaving at once gives them no such moment.
os._exit(0)
