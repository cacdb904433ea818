PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: serve install test lint lock

serve: install
	$(BIN)/modelkiln serve $(ARGS)

install: $(VENV)/installed

# pip compiles bytecode as it installs, which halves the time that importing TensorFlow takes.
$(VENV)/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --compile --require-hashes --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs uv. Add ARGS=--upgrade to move to newer releases.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate \
		pyproject.toml --group dev --output-file requirements.txt $(ARGS)
