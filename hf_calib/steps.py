"""What a recipe is made of, and what a task of your own needs.

`steps.pyi` lists them. Each is imported on first use, so a recipe's `--help` waits for none.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("hf_calib", __file__)
