"""`hf-calib export`."""

import shlex
from argparse import Namespace

from hf_calib.api import exporting
from hf_calib.cli.printing import show
from hf_calib.reporting.tables import bullets


def export(flags: Namespace) -> None:
    given = {name: value for name, value in vars(flags).items() if value is not None}
    show(bullets(exporting.export(**given).lines))
    command = f"hf-calib predict {shlex.quote(str(flags.destination))} new.csv --output predictions.csv"
    show(f"\nRun it on new data, here in new.csv:\n  {command}")
