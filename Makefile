# Each target sets up what it needs in .venv, given Python 3.11+ and a C++ compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Other people's models get an environment of their own, as torchvision decides its PyTorch.
LIBRARIES := $(VENV)/libraries
WITH_TIMM := notebooks/17-fine-tuning-with-timm.ipynb
# So do the CUDA extra's libraries, which take 3 GB.
CUDA := $(VENV)/cuda
# So do the lowest versions that pyproject.toml allows.
OLDEST := $(VENV)/oldest
CPU_EXTRAS := bioimageio cluster dashboard formats heif onnx tensorboard torch
OLDEST_TESTS := app batches browser cli cluster images inference interop optim painting panels presets run
BUILD := pyproject.toml setup.py nbkit/backend/arithmetic.h $(shell find nbkit/backend/cpu/native -type f)
# Two processes share the cores, so libraries' threads should not spin while they wait. They take
# files in the order given, which has the long ones early.
IN_TWO = OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(1)/pytest \
  -n 2 --dist loadscope --no-loadscope-reorder --durations=10
# The tests start many Pythons, and none should compile nbkit again.
unexport PYTHONDONTWRITEBYTECODE
# The benchmarks and the pictures use ONNX Runtime too, which would report to its makers.
export ORT_DISABLE_TELEMETRY := 1

.PHONY: lab test test-full test-oldest lint docs browser gpu benchmarks notebooks screenshots clean

lab: $(VENV)/.lab
	$(BIN)/nbkit lab -- $(JUPYTER)

test: browser
	$(MAKE) -j2 lint docs
	$(call IN_TWO,$(BIN)) --timeout=300 --nbval-lax --nbval-current-env \
	  notebooks tests --doctest-modules nbkit --ignore nbkit/__main__.py

test-full: test test-oldest $(LIBRARIES)/.made $(CUDA)/.made
	@command -v qemu-aarch64 && command -v aarch64-linux-gnu-g++ && command -v clang++ \
	  || { apt-get update -qq && apt-get install -y -qq qemu-user g++-aarch64-linux-gnu clang; }
	$(call IN_TWO,$(BIN)) --timeout=1800 --nbval-lax --nbval-current-env -m slow notebooks tests
	$(LIBRARIES)/bin/pytest --timeout=900 tests/libraries
	$(LIBRARIES)/bin/pytest --timeout=900 --nbval-lax --nbval-current-env -m slow $(WITH_TIMM)
	$(CUDA)/bin/pytest --timeout=900 tests/cuda/libraries

# nbkit is not installed there: it comes from this folder, with the kernels that `make test` built.
# Old libraries use what the newest versions of their own dependencies deprecate.
test-oldest: browser $(OLDEST)/.made
	PYTHONPATH="$(CURDIR)" NBKIT_TEST_DEVICES=cpu $(call IN_TWO,$(OLDEST)/bin) --timeout=300 \
	  -W ignore::DeprecationWarning $(OLDEST_TESTS:%=tests/%)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Zensical's cache does not notice a changed docstring. `python -m` lets it import from this folder.
docs: $(VENV)/.docs
	$(BIN)/python -m zensical build --clean --strict

# A Python with CuPy and nbkit's dependencies is used as it is, so this needs no network.
gpu:
	@if $(PYTHON) -c 'import cupy, nbkit' 2>/dev/null; then $(PYTHON) -m scripts.gpu_checks $(CHECKS); \
	else $(MAKE) $(VENV)/.gpu; $(BIN)/python -m scripts.gpu_checks $(CHECKS); fi

benchmarks: browser
	$(BIN)/python -m benchmarks $(DATA)

notebooks: $(VENV)/.test $(LIBRARIES)/.made
	$(BIN)/python -m scripts.run_notebooks $(filter-out $(WITH_TIMM),$(wildcard notebooks/*.ipynb))
	$(LIBRARIES)/bin/python -m scripts.run_notebooks $(WITH_TIMM)

screenshots: browser
	$(BIN)/python -m scripts.screenshots
	$(BIN)/python -m scripts.guide_pictures

# A Chromium on PATH, else Debian's where it can be installed, else Playwright's own.
browser: $(VENV)/.test
	@command -v chromium || command -v chromium-browser || command -v google-chrome \
	  || test -n "$$NBKIT_CHROMIUM" \
	  || { test "$$(id -u)" = 0 && apt-get update -qq && apt-get install -y -qq chromium; } \
	  || $(BIN)/playwright install chromium

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nbkit needs Python 3.11 or later: make PYTHON=/path/to/python3")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.lab: $(BUILD) | $(BIN)/python
	$(BIN)/python -m pip install -e '.[cluster]'
	@extra=$$($(BIN)/nbkit doctor --extra); test -z "$$extra" || $(BIN)/python -m pip install -e ".[$$extra]"
	touch $@

$(VENV)/.gpu: $(VENV)/.lab
	@extra=$$($(BIN)/nbkit doctor --extra); test -n "$$extra" && \
	$(BIN)/python -m pip install -e ".[$$extra,torch]" pytest
	touch $@

$(VENV)/.docs: $(BUILD) | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[cluster,docs]'
	touch $@

$(VENV)/.test: $(BUILD) | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test]'
	touch $@ $(VENV)/.docs

$(LIBRARIES)/.made: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/python -m pip install -q -e '.[onnx,torch,test-libraries]'
	touch $@

$(CUDA)/.made: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv $(CUDA)
	$(CUDA)/bin/python -m pip install -q -e '.[cuda13]' pytest pytest-timeout
	touch $@

# Each is pinned to its floor first, so that floors which do not go together are an error.
$(OLDEST)/.made: pyproject.toml | $(BIN)/python
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/python -m pip install -q uv
	$(OLDEST)/bin/uv pip compile -q --resolution lowest-direct --no-deps \
	  $(CPU_EXTRAS:%=--extra %) pyproject.toml -o $(OLDEST)/floors.txt
	$(OLDEST)/bin/uv pip install -q --python $(OLDEST) -r $(OLDEST)/floors.txt \
	  -r pyproject.toml --extra test-tools
	touch $@

clean:
	rm -rf $(VENV) build site .cache nbkit.egg-info nbkit/backend/cpu/*.so
