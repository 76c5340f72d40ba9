# Every target first creates a virtual environment in $(VENV), once.
VENV ?= .venv
ARGS ?=

# The interpreter that .python-version names if it runs, otherwise python3. The fallbacks are resolved outside this
# directory, where a pyenv shim does not insist on that version.
PINNED_PYTHON := python$(shell cat .python-version)
PRINT_EXECUTABLE := -c 'import sys; print(sys.executable)' 2>/dev/null
PYTHON ?= $(shell $(PINNED_PYTHON) $(PRINT_EXECUTABLE) \
	|| { cd / && { $(PINNED_PYTHON) $(PRINT_EXECUTABLE) || python3 $(PRINT_EXECUTABLE); }; } || echo python3)

.PHONY: higgs test lint setup peers

higgs: $(VENV)/.has-package  ## Train on HIGGS. Options go in ARGS="--data FILE --workers 2"
	$(VENV)/bin/python workflows/train_higgs.py $(ARGS)

test: $(VENV)/.has-test  ## Run the tests. pytest's options go in ARGS
	$(VENV)/bin/python -m pytest -q $(ARGS)

lint: $(VENV)/.has-lint  ## Check style, types and import layers
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

setup: $(VENV)/.has-package  ## Only install the package and $(VENV)/bin/dasknewton

peers: $(VENV)/.has-peers  ## Install the libraries that the benchmarks compare with

$(VENV)/pyvenv.cfg:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Python >= 3.14 is required: make PYTHON=...")'
	"$(PYTHON)" -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.has-package: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@ $(VENV)/.has-package
