PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# The engines and the image kernels are tested on XLA as users have it. For the rest, it compiles a third faster.
COMPILED := tests/training tests/augment
QUICK_XLA := XLA_FLAGS=--xla_cpu_use_fusion_emitters=false

# Many tests start a Python of their own, and each would compile fedloom again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint docs benchmarks

demo: $(VENV)/.core
	$(BIN)/fedloom demo $(if $(OUT),--out "$(OUT)")

test: $(VENV)/.dev
	$(PYTEST) --no-loadscope-reorder $(COMPILED)
	$(QUICK_XLA) $(PYTEST) --no-loadscope-reorder $(addprefix --ignore=,$(COMPILED))

quick: $(VENV)/.dev
	$(QUICK_XLA) $(PYTEST) -m "not slow" @tests/quick.txt

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Any warning fails the build, such as a link to a page or a heading that is not there.
docs: $(VENV)/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --nitpicky --fresh-env --doctree-dir build/doctrees docs build/docs
	@echo "The manual is build/docs/index.html"

benchmarks: $(VENV)/.dev
	$(BIN)/python benchmarks/rounds.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

# torch goes first and by itself, so that nothing else picks another build of it.
$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) torch==2.13.0
	$(PIP) --editable ".[dev,torch,tensorflow,ray,privacy]"
	touch $@ $(VENV)/.core
