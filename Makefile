PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pip compiles bytecode as it installs, which halves the time that importing TensorFlow takes.
INSTALL := $(BIN)/pip install --quiet --compile
LOCK := uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate
TORCH := torch==2.14.1 torchvision==0.29.1 sentence-transformers==6.3.0 timm==1.0.32
# The quick parts of the sweeps and of the probes, and the tests that generate their models.
SAMPLES := $(wildcard tests/test_sweep*.py tests/conversion/test_*_probes.py tests/conversion/test_*_properties.py)
# The tests that spend their time in starting, killing and waiting for processes.
DEPLOYMENTS := tests/test_command_line.py tests/test_gpus.py $(patsubst %,tests/service/test_%.py,folders_and_code gpu_workers many_machines processes recovery resilience sharing)
# Models that keep state, whose check is long sequences of calls.
STATE := $(wildcard tests/*/test_state*.py) tests/conversion/test_decoders.py tests/triton/test_sequences.py
# Engines, reduced precision and samples, which are built, calibrated and timed, and the models that are large on purpose.
PRECISION := $(patsubst %,tests/conversion/test_%.py,cost cpu_target embedded_preprocessing engine engine_check int8_pairs precision sample_files) tests/service/test_engines.py
PYTORCH := $(filter-out $(SAMPLES),$(wildcard tests/conversion/test_pytorch*.py)) tests/conversion/test_huggingface.py tests/conversion/test_own_code.py tests/test_live_models.py
MANUAL := tests/service/test_manual.py tests/service/test_guides.py
PAGE := $(wildcard tests/service/test_page*.py)
# In the files' own order, since by default a file of a few slow tests would come last and run alone.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: serve install install-dev test test-pytorch test-state test-precision test-page test-manual test-deployments test-sweeps test-gpu test-images lint lint-page lock

serve: install
	$(BIN)/modelkiln serve $(ARGS)

install: $(VENV)/installed

$(VENV)/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --require-hashes --requirement requirements.txt
	$(INSTALL) --no-deps --no-build-isolation --editable .
	touch $@

install-dev: $(VENV)/installed-dev

# torch and what depends on it are not in the lock, so that pip takes a CPU build where it is offered one.
$(VENV)/installed-dev: $(VENV)/installed requirements/dev.txt requirements/triton.txt
	$(INSTALL) --require-hashes --requirement requirements/dev.txt
	$(INSTALL) --require-hashes --no-deps --upgrade --target $(VENV)/triton --requirement requirements/triton.txt
	$(INSTALL) $(TORCH)
	touch $@

test: install-dev
	$(PYTEST) $(addprefix --ignore=,$(DEPLOYMENTS) $(SAMPLES) $(STATE) $(PRECISION) $(PYTORCH) $(PAGE) $(MANUAL)) $(ARGS)

test-pytorch: install-dev
	$(PYTEST) $(PYTORCH) $(ARGS)

test-state: install-dev
	$(PYTEST) $(STATE) $(ARGS)

test-precision: install-dev
	$(PYTEST) $(PRECISION) $(ARGS)

test-page: install-dev
	$(PYTEST) $(PAGE) $(ARGS)

# Each guide is slow and stands alone, so the two processes share them out.
test-manual: install-dev
	$(PYTEST) --dist load $(MANUAL) $(ARGS)

test-deployments: install-dev
	$(PYTEST) $(DEPLOYMENTS) $(ARGS)

test-sweeps: install-dev
	$(PYTEST) $(SAMPLES) $(ARGS)

# Needs an NVIDIA GPU. It installs TensorRT, unless Python finds one already.
test-gpu: install-dev
	$(BIN)/python -c "import tensorrt" 2>/dev/null || $(INSTALL) --no-build-isolation --editable ".[tensorrt]"
	$(BIN)/pytest -m gpu $(ARGS)

# Needs root, buildah and debootstrap, but neither a Docker engine nor a registry.
test-images: install-dev
	$(BIN)/pytest -m images tests/images $(ARGS)

lint: install-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs Node.js. It checks the web page's JSDoc types, against the API's own schema.
lint-page: install-dev
	$(BIN)/python -c "import json, app.main; print(json.dumps(app.main.app.openapi()))" > page-types/openapi.json
	cd page-types && npm ci --silent && npx openapi-typescript openapi.json --output api.d.ts && npx tsc

# Needs uv. Add ARGS=--upgrade to move to newer releases. The tests' versions decide the others'.
lock:
	$(LOCK) pyproject.toml --group dev --extra paddle --extra tensorrt-rtx --output-file requirements/dev.txt $(ARGS)
	$(LOCK) pyproject.toml --group build --constraint requirements/dev.txt --output-file requirements.txt
	$(LOCK) --group api --constraint requirements/dev.txt --output-file requirements/api.txt
