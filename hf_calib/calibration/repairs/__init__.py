"""Repairs: maps from a model's logits to better calibrated ones. A new one is a file here with a `Repair` in it."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
