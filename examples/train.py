"""Train a tiny language model on two corpora of uint16 tokens. Stop it at any time, and go on with any number of ranks.

rangefetch run -- torchrun --nproc-per-node 2 examples/train.py s3://bucket/web/ s3://bucket/code/ --steps 1000
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import rangefetch

CONTEXT, VOCABULARY, GLOBAL_BATCH, SAVE_EVERY = 64, 1 << 16, 8, 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("web")
    parser.add_argument("code")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    arguments = parser.parse_args()

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 8), torch.nn.Linear(8, VOCABULARY)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    corpora = [
        rangefetch.TokenDataset(shards, CONTEXT + 1, "uint16", stride=CONTEXT)
        for shards in (arguments.web, arguments.code)
    ]
    data = rangefetch.Mixture(corpora, weights=[0.7, 0.3], length=10**12)  # Longer than any run.
    batches = rangefetch.BatchSampler(data, GLOBAL_BATCH, seed=1, steps=arguments.steps)

    step = 0
    if arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        batches.load_state_dict(saved["batches"])
        step = saved["step"]

    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for batch in DataLoader(data, batch_sampler=batches, num_workers=2):
        tokens = batch.long().to(device)
        loss = torch.nn.functional.cross_entropy(parallel(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1

        dist.all_reduce(loss := loss.detach())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss / dist.get_world_size():.4f}", flush=True)
            if step % SAVE_EVERY == 0 or step == arguments.steps:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                draft = arguments.checkpoint.with_suffix(".new")
                torch.save(state | {"batches": batches.state_dict(step)}, draft)
                draft.replace(arguments.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
