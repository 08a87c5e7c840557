"""Train Hugging Face models whose probabilities can be trusted, and show whether they can."""

import lazy_loader

# `__init__.pyi` lists the names. Each is imported on first use: Transformers takes seconds to load, and neither the
# losses nor `--help` need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
