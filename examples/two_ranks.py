"""A matrix product whose K is shared out among ranks, which may share one card and one cache:

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/two_ranks.py
"""

import os

import torch
import torch.distributed as dist

from nvdsl import kernels

cards = torch.cuda.device_count()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % cards) if cards else "cpu"
# NCCL needs a card for each rank.
dist.init_process_group("nccl" if cards >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
x, w = (torch.randint(-2, 3, (128, 64 * ranks)).to(device, torch.float16) for _ in range(2))
mine = slice(64 * rank, 64 * (rank + 1))

dist.all_reduce(torch.zeros(1, device=device))  # so that all ranks compile at the same moment
y = kernels.gemm(x[:, mine], w[:, mine].T).float()
dist.all_reduce(y)

assert torch.equal(y, x.float() @ w.float().T)
print(f"rank {rank}: PASS\n", end="")
dist.destroy_process_group()
