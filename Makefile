# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
OLDEST_PYTHON ?= python3.10
FUZZ_SECONDS ?= 300
GPFLOW = gpflow==2.10.0
KERAS_HUB = keras-hub==0.32.0
WORKERS ?= 2
PYTEST = -m pytest -q -n $(WORKERS) --dist loadfile

export TF_CPP_MIN_LOG_LEVEL ?= 3
export PIP_DISABLE_PIP_VERSION_CHECK = 1

.PHONY: demo quick test lint bench notebooks test-long test-oldest fuzz architectures gpflow keras-project

demo: $(VENV)/.demo
	$(BIN)/tensor-contracts watch examples/train.py; test $$? = 1
	$(BIN)/python examples/digits.py

quick: lint
	$(BIN)/python $(PYTEST) -m "not slow"

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p tensor_contracts
	$(BIN)/python -m pytest -q tests/test_layers.py

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ONLY)

# Runs the notebooks and stores their outputs.
notebooks: $(VENV)/.dev
	$(BIN)/python -m tests.test_notebooks

test-long: $(VENV)/.dev
	HYPOTHESIS_PROFILE=long $(BIN)/python $(PYTEST) --dist load -m hypothesis

# Trains over 100 architectures under watch, and fine-tunes a small model, which it downloads.
architectures: $(VENV)/.dev
	$(BIN)/python $(PYTEST) --dist load tests/training/all_architectures.py

# Translates GPflow's check_shapes specs, and compares verdicts. The wheel is read, not installed.
gpflow: $(VENV)/.dev
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	$(BIN)/python -m pip download -q --no-deps --only-binary :all: -d "$$folder" $(GPFLOW) && \
	$(BIN)/python -m tests.migration.gpflow "$$folder"

# Infers contracts for the layers of KerasHub, which it downloads, and seeds faults into their calls.
keras-project: $(VENV)/.dev
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	$(BIN)/python -m pip download -q --no-deps --only-binary :all: -d "$$folder" $(KERAS_HUB) && \
	$(BIN)/python -m tests.infer.keras_project "$$folder"

fuzz: $(VENV)/.dev
	$(BIN)/pip install -q atheris
	$(BIN)/python -m tests.spec.fuzz -max_total_time=$(FUZZ_SECONDS)

test-oldest: .venv-oldest/.dev
	.venv-oldest/bin/python $(PYTEST)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints/current.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints/current.txt -e ".[torch,tensorflow]" scikit-learn
	touch $@

$(VENV)/.dev: pyproject.toml constraints/current.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints/current.txt -e ".[dev,bench]"
	touch $@

.venv-oldest/.dev: pyproject.toml constraints/oldest.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q -c constraints/oldest.txt -e ".[dev]"
	touch $@
