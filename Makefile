PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
BASE_STAMP := .venv/.base-$(PYTHON_VERSION)
DEV_STAMP := .venv/.dev-$(PYTHON_VERSION)

# The path of the first interpreter of that version; `make PYTHON=PATH` overrides it. Each candidate is run,
# because a pyenv shim exists even where it fails. uv's interpreters need not be on PATH.
PRINT_PATH := -c 'import sys; sys.version.startswith("$(PYTHON_VERSION).") and print(sys.executable)' 2>/dev/null
PYTHON = $(shell { python$(PYTHON_VERSION) $(PRINT_PATH); python3 $(PRINT_PATH); \
	PYENV_VERSION=$(PYTHON_VERSION) python$(PYTHON_VERSION) $(PRINT_PATH); \
	uv python find --system $(PYTHON_VERSION) 2>/dev/null; } | head -n 1)
MISSING_PYTHON := mscan needs Python $(PYTHON_VERSION): install it with `uv python install $(PYTHON_VERSION)` or \
	`pyenv install $(PYTHON_VERSION)`, or run `make PYTHON=/path/to/python$(PYTHON_VERSION)`

.PHONY: demo test lint benchmark prototxt

demo: $(BASE_STAMP)
	$(BIN)/mscan demo

test: $(DEV_STAMP)
	$(BIN)/pytest -n auto --maxprocesses 4

# The link makes the repository the `mscan` namespace, as it is when installed.
lint: $(DEV_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	mkdir -p .venv/typing && ln -sfn ../.. .venv/typing/mscan
	cd .venv/typing && ../bin/mypy --config-file ../../pyproject.toml $(patsubst %,-p mscan.%,prototxt layers data_prep tools)

benchmark: $(DEV_STAMP)
	$(BIN)/python -m tests.benchmarks

prototxt: $(BASE_STAMP)
	$(BIN)/python -m mscan.prototxt

# --clear replaces a .venv of another Python version.
$(BIN)/python$(PYTHON_VERSION):
	"$(or $(PYTHON),$(error $(MISSING_PYTHON)))" -m venv --clear .venv

$(BASE_STAMP): pyproject.toml | $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(DEV_STAMP): pyproject.toml | $(BIN)/python$(PYTHON_VERSION)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(BASE_STAMP)
