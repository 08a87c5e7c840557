"""Run the arms and seeds of a study, and compare each arm with the baseline.

python recipes/study.py
python recipes/study.py recipes/studies/banking77.yaml --data_dir data
python recipes/study.py my_study.yaml --seeds 0 --set max_steps=5 --output_dir runs/trial
"""

import argparse
import os
import shlex
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hf_calib.errors import InputError, entry_point

if TYPE_CHECKING:
    from hf_calib.tools.study_plan import StudyPlan

SHIPPED = Path(__file__).parent / "studies"


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description="Run the arms and seeds of a study, and compare them.")
    shipped = ", ".join(sorted(path.stem for path in SHIPPED.glob("*.yaml")))
    flags.add_argument("study", nargs="?", default="digits", help=f"a YAML file, or one of: {shipped}")
    flags.add_argument("--output_dir", type=Path, help="by default runs/studies/ and the file's name")
    flags.add_argument("--data_dir", type=Path, default=Path("data"), help="what $data stands for (default: data)")
    flags.add_argument("--seeds", type=int, nargs="+", help="in place of the file's")
    flags.add_argument("--set", nargs="+", default=[], metavar="FLAG=VALUE", help="for every run, over the file")
    flags.add_argument("--launcher", default="", help='what starts each run, such as "accelerate launch"')
    flags.add_argument("--report_only", action="store_true", help="run nothing, and report on the finished runs")
    return flags


def run_all(plan: "StudyPlan", launcher: list[str]) -> None:
    from hf_calib.reporting.tables import printable

    for job in plan.jobs():
        print(f"{printable(job.name)}: ", end="", flush=True)
        if job.results() is not None:
            print("already finished")
        elif missing := [need.name for need in job.needs.values() if need.results() is None]:
            print(f"skipped, since it needs {printable(missing[0])}")
        else:
            start = time.monotonic()
            job.run(launcher)
            outcome = "finished" if job.results() is not None else f"failed; {printable(job.why_unfinished())}"
            print(f"after {time.monotonic() - start:.0f} s, {outcome}", flush=True)


@entry_point()
def main(argv: Sequence[str] | None) -> None:
    flags = parser().parse_args(argv)
    # Only now, so that --help answers at once.
    from hf_calib.tools.study_plan import StudyPlan, read_overrides, read_study
    from hf_calib.tools.study_results import write_results

    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(
            'Each rank would run the whole study. Start it with python, and --launcher "accelerate launch".'
        )
    launcher = shlex.split(flags.launcher)
    if launcher and not shutil.which(launcher[0]):
        raise InputError(f"--launcher starts with {launcher[0]!r}, which is not on the PATH.")
    path, shipped = Path(flags.study), SHIPPED / f"{flags.study}.yaml"
    path = shipped if shipped.is_file() and not path.is_file() else path
    folder = flags.output_dir or Path("runs", "studies", path.stem)
    plan = StudyPlan(read_study(path, flags.seeds), folder, flags.data_dir, read_overrides(flags.set))
    plan.check()
    if not flags.report_only:
        try:
            run_all(plan, launcher)
        except KeyboardInterrupt:
            sys.exit("\nStopped. The same command goes on from here, and --report_only shows what has finished.")
    if not write_results(plan) and not flags.report_only:
        sys.exit("Some runs did not finish. The same command tries them again.")


if __name__ == "__main__":
    main(None)
