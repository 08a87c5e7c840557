PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet -c .ci/constraints.txt
RUNTIME := .venv/.runtime
DEV := .venv/.dev

.PHONY: demo test test-slow test-floors lint gpu

demo: $(RUNTIME)
	$(BIN)/python recipes/translate.py --output_dir runs/demo --overwrite_output_dir --fold_calibration

test: $(DEV)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not slow"

test-slow: $(DEV)
	$(INSTALL) -e '.[deepspeed]'
	$(BIN)/python -m pytest -q -n 2 -m slow

test-floors: $(DEV)
	bash .ci/test-floors

# With the machine's own Python, whose torch has CUDA. It installs nothing. FLAGS go to the script.
gpu:
	$(PYTHON) benchmarks/gpu.py $(FLAGS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	bash .ci/check-size
	! $(BIN)/radon cc --min D --show-complexity hf_calib recipes | grep .

$(RUNTIME): pyproject.toml .ci/constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

$(DEV): $(RUNTIME)
	$(INSTALL) -e '.[dev]'
	touch $@
