"""Training on several machines, which may or may not see the same `output_dir`."""

import logging
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hf_calib.errors import InputError
from hf_calib.run import ranks

logger = logging.getLogger(__name__)


def choose_writers(args: Any) -> None:
    """Set `save_on_each_node` so that every disk has one writer."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", args.world_size)) >= args.world_size:
        return
    is_split = args.distributed_state.distributed_type in ("FSDP", "DEEPSPEED") or bool(args.fsdp or args.deepspeed)
    sees_marker = _sees_the_first_ranks_folder(args)
    machines = sum(ranks.from_all(args.local_process_index == 0))
    sharing = sum(ranks.from_all(args.local_process_index == 0 and sees_marker))
    if sharing < machines and (sharing > 1 or (is_split and args.save_strategy != "no")):
        reason = "only some of them" if sharing > 1 else "none of the others, as checkpoints of a sharded model need"
        raise InputError(
            f"The first machine shares {args.output_dir} with {reason}. Choose a folder that all machines share."
        )
    on_each = sharing < machines and not is_split
    if on_each != args.save_on_each_node:
        who = "each of them keeps its own checkpoints" if on_each else "only the first one saves"
        logger.info(f"The machines {'do not ' * (sharing < machines)}share {args.output_dir}, so {who}.")
        args.save_on_each_node = on_each


def _sees_the_first_ranks_folder(args: Any) -> bool:
    with ExitStack() as stack:

        def marker() -> str:
            Path(args.output_dir).mkdir(parents=True, exist_ok=True)
            return Path(stack.enter_context(tempfile.NamedTemporaryFile(dir=args.output_dir)).name).name

        name = ranks.from_main(marker)
        with ranks.failing_together():
            return Path(args.output_dir, name).exists()
