"""`hf-calib vit` with default flags, then `export`, beside the linear probe.

python benchmarks/vit_defaults.py DATA [cifar10 cifar100 digits] [--rows 400 100 400] [FLAGS OF THE RECIPE]
python benchmarks/vit_defaults.py DATA cifar10 --rows 10000 2000 5000 --from_scratch
"""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import hf_calib
from hf_calib.cli import main as hf_calib_command

SPLITS = {"train": "train", "validation": "eval", "test": "predict"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("datasets", nargs="*", default=["cifar10", "cifar100", "digits"])
    parser.add_argument("--rows", type=int, nargs=3, default=[400, 100, 400], help="to train, validate and test on")
    parser.add_argument("--output_dir", type=Path, help="keep the runs here")
    flags, others = parser.parse_known_args()
    limits = [f"--max_{word}_samples={rows}" for word, rows in zip(SPLITS.values(), flags.rows, strict=True)]
    print("| data | accuracy | linear probe | exported ECE | noise |")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(flags.output_dir or folder):
        for name in flags.datasets:
            files = [f"--{split}_file={flags.data / name / split}.parquet" for split in SPLITS if name != "digits"]
            with contextlib.redirect_stdout(sys.stderr):
                hf_calib_command(["vit", *files, *limits, *others, f"--output_dir={name}"])
            exported = json.loads((hf_calib.export(name, f"{name}-export").path / "all_results.json").read_text())
            figures = [exported[f"test_{metric}"] for metric in ("accuracy", "baseline_accuracy", "ece")]
            noise = hf_calib.report(name).as_json()["repair"]["ece_of_a_perfect_model"]
            cells = (f"{value:.3f}" for value in (*figures, noise))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
