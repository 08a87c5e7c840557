"""The `hf-calib` command. It imports only the part that was asked for, so that `--help` answers at once."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

_COMMANDS = {
    "translate": ("hf_calib.recipes.translate", "train a translation model"),
    "language-model": ("hf_calib.recipes.language_model", "train a causal or masked language model"),
}


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    command = words[0].replace("_", "-") if words else None
    if command not in _COMMANDS:
        parser = argparse.ArgumentParser(
            "hf-calib",
            description="Train models whose probabilities can be trusted, and show whether they can.",
            epilog="hf-calib COMMAND --help lists a command's flags.",
        )
        commands = parser.add_subparsers(metavar="COMMAND", required=True)
        for name, (_, description) in _COMMANDS.items():
            commands.add_parser(name, help=description)
        parser.parse_args(words or ["--help"])
        return
    import_module(_COMMANDS[command][0]).main(words[1:])


if __name__ == "__main__":
    main()
