"""A rank that exits right after it has waited for the others, while Gloo's threads lag behind as on a busy machine."""

import os
import sys
from pathlib import Path

import torch.distributed as dist

from hf_calib.modeling import ranks

if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    sys.setswitchinterval(5)
    dist.init_process_group("gloo")
    ranks.from_main(lambda: None)
    workers = [task for task in Path("/proc/self/task").iterdir() if "gloo_runloop" in (task / "comm").read_text()]
    assert workers
    for worker in workers:
        os.sched_setscheduler(int(worker.name), os.SCHED_IDLE, os.sched_param(0))
    ranks.all_gather_object(None)
