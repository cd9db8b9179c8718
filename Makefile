# The first interpreter that is new enough. pyenv fails in this directory unless it has the version in .python-version.
PYTHON ?= $(shell for directory in . /; do for name in python3 python3.14 python3.15; do \
	(cd $$directory && $$name -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)') 2>/dev/null && exit; \
	done; done)
# The versions that are known to work. `make demo CONSTRAINTS=` installs the latest ones instead.
CONSTRAINTS ?= constraints.txt
INSTALL = .venv/bin/python -m pip install --quiet $(addprefix --constraint ,$(CONSTRAINTS))
export PATH := $(CURDIR)/.venv/bin:$(PATH)
export MLFLOW_DISABLE_TELEMETRY := true

.PHONY: demo test test-slow lint docs benchmark constraints

demo: .venv/installed
	.venv/bin/python projects/sample_data.py breast_cancer projects/demo/data.csv
	.venv/bin/mlflow run . --env-manager local -P config=projects/demo/config.yaml
	@echo
	@echo "Run 'source .venv/bin/activate', then the UI and Serve commands above."

test: .venv/installed-dev
	.venv/bin/pytest -n 2 --dist loadfile -m "not slow"

test-slow: .venv/installed-dev
	.venv/bin/pytest -n 2 --dist loadfile -m slow

lint: .venv/installed-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

docs: .venv/installed-dev
	.venv/bin/python -m tools.generate_reference
	.venv/bin/zensical build --clean --strict

benchmark: .venv/installed-dev
	.venv/bin/python -m benchmarks $(ARGS)

constraints: .venv/installed-dev
	.venv/bin/uv pip compile --quiet --upgrade --universal --all-extras --no-annotate --no-emit-package voting-mlflow \
		--custom-compile-command "make constraints" --output-file constraints.txt pyproject.toml

.venv/bin/python:
	$(or $(PYTHON),$(error Python 3.14 or later was not found. Install it, or pass PYTHON=/path/to/python)) -m venv .venv

.venv/installed: pyproject.toml $(CONSTRAINTS) | .venv/bin/python
	$(INSTALL) -e .
	touch $@

.venv/installed-dev: pyproject.toml $(CONSTRAINTS) | .venv/bin/python
	$(INSTALL) -e ".[dev]"
	touch $@ .venv/installed
