"""`torchrun mix.py WAY FOLDER HALT URL...` records each step's global batch, from the checkpoint in FOLDER if any.

WAY is how it resumes. After step HALT each rank makes a file, and waits to be killed.
"""

import json
import os
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

import rangefetch

STEPS, GLOBAL_BATCH, MICRO_BATCH, SAVE_EVERY = 30, 16, 2, 4
way, folder, halt, *urls = sys.argv[1:]
checkpoint = Path(folder, "checkpoint.pt")
saved = torch.load(checkpoint) if checkpoint.exists() else {"step": 0, "loader": {}}

dist.init_process_group("gloo")
data = rangefetch.Mixture([rangefetch.TokenDataset(url, 64, "uint16") for url in urls], [0.7, 0.3])
settings = {"seed": 1, "micro_batch_size": MICRO_BATCH}
if way == "start_step":
    batches = rangefetch.BatchSampler(
        data, GLOBAL_BATCH, start_step=saved["step"], steps=STEPS - saved["step"], **settings
    )
    loader = torch.utils.data.DataLoader(data, batch_sampler=batches, num_workers=2)
else:
    batches = rangefetch.BatchSampler(data, GLOBAL_BATCH, steps=STEPS, **settings)
    loader = StatefulDataLoader(data, batch_sampler=batches, num_workers=2)
    loader.load_state_dict(saved["loader"])

step, rows = saved["step"], []
for batch in loader:
    rows += batch.tolist()
    if len(rows) * dist.get_world_size() < GLOBAL_BATCH:
        continue
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), rows)
    step, rows = step + 1, []
    if dist.get_rank() == 0:
        with Path(folder, "steps.jsonl").open("a") as log:
            print(json.dumps([step, [row for some in everyone for row in some]]), file=log)
        if step % SAVE_EVERY == 0:
            torch.save({"step": step, "loader": loader.state_dict() if way == "state_dict" else {}}, checkpoint)
    if step == int(halt):
        Path(folder, f"halted-{step}-{os.getpid()}").touch()
        threading.Event().wait(200)
dist.destroy_process_group()
