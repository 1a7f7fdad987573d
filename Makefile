# The tests need the version in .python-version. The demo also runs on later ones.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin

.PHONY: demo test test-fast test-gpu lint

demo: .venv/.core
	$(BIN)/python train.py
	$(BIN)/python sample.py runs/digits

test: .venv/.test
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

FAST_TESTS := tests/data tests/diffusion tests/sampling/test_guidance.py \
	tests/storage/test_checkpoints.py $(addprefix tests/training/test_,callbacks.py config.py)

test-fast: .venv/.test
	$(BIN)/python -m pytest -n 2 --dist loadfile --ignore tests/data/test_tfds.py $(FAST_TESTS)

# It needs a CUDA build of JAX in .venv. JAX fails to start if there is no GPU.
test-gpu: .venv/.test
	JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m pytest -m gpu

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

# torch-fidelity would bring torchvision, which the tests do not need.
.venv/.test: .venv/.core
	$(BIN)/pip install --quiet --editable ".[test]"
	$(BIN)/pip install --quiet --no-deps torch-fidelity==0.4.0
	touch $@
