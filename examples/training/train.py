"""Trains a small network on CPUs under torchrun, and resumes from its checkpoint if it has one."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import distributed, nn

STEPS, SAVE_EVERY = 400, 20
checkpoint = Path(sys.argv[1])

distributed.init_process_group("gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

done = 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["step"]
print(f"rank {rank} of {ranks} in {os.environ['HYPERFED_CLUSTER']} starts after step {done}")

parallel = nn.parallel.DistributedDataParallel(model)
for step in range(done + 1, STEPS + 1):
    # Each rank gets a batch of its own, and the same one whether or not the job was interrupted.
    torch.manual_seed(step * ranks + rank)
    x = torch.rand(256, 1) * 6 - 3
    loss = nn.functional.mse_loss(parallel(x), torch.sin(x))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % SAVE_EVERY == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        # The rename keeps the last checkpoint whole if the pod is stopped while it writes.
        torch.save(state, checkpoint.with_suffix(".new"))
        checkpoint.with_suffix(".new").replace(checkpoint)
        print(f"step {step} loss {loss.item():.4f}")
    time.sleep(0.25)  # This leaves you time to interrupt the job.

distributed.destroy_process_group()
