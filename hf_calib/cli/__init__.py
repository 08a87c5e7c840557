"""The `hf-calib` command. It imports only the part that was asked for, so that `--help` answers at once."""

import sys
from collections.abc import Sequence
from importlib import import_module

from hf_calib.cli.commands import MODULES, RECIPES, parsed
from hf_calib.errors import entry_point


@entry_point()
def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if (recipe := words[0].replace("_", "-")) in RECIPES:
        import_module(f"hf_calib.recipes.{recipe.replace('-', '_')}").main(words[1:])
    else:
        flags = parsed(words)
        getattr(import_module(f"{__name__}.{MODULES.get(words[0], words[0])}"), words[0])(flags)
