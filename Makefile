# Each environment is built on first use, and again when its pins change.
# .python-version names 3.14, since Ray has no build for 3.15.
PYTHON ?= python3
# verl runs on no newer Python, and SGLang has no build for 3.14. Only pyenv reads the variable.
PYTHON_FOR_FRAMEWORKS ?= PYENV_VERSION=3.12 python3.12
JOBS ?= 2
ARGS ?=
BIN := .venv/bin
# Runs a command in a network namespace that has only loopback. Linux only.
OFFLINE := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh

.PHONY: setup train test test-slow test-oldest test-gpu test-sglang verl-job docs lint peers frameworks bench bench-gpu

# Few of the installed modules are ever imported, so each is compiled on first use, and kept.
unexport PYTHONDONTWRITEBYTECODE

# $(call environment,FOLDER,PYTHON,PINS)
define environment
	$(2) -m venv $(1)
	$(1)/bin/python -m pip install --quiet --no-compile -r $(3)
	$(1)/bin/python -m pip install --quiet --no-deps --editable .
	touch $(1)/.done
endef

.venv/.done: requirements/main.txt pyproject.toml
	$(call environment,.venv,$(PYTHON),$<)
.venv-frameworks/.done: requirements/frameworks.txt pyproject.toml
	$(call environment,.venv-frameworks,$(PYTHON_FOR_FRAMEWORKS),$<)
.peers/previous/.done: requirements/previous.txt | .venv-frameworks/.done
	.venv-frameworks/bin/python -m pip install --quiet --no-deps --upgrade --target $(@D) -r $<
	touch $@
.venv-sglang/.done: requirements/sglang.txt
	$(PYTHON_FOR_FRAMEWORKS) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-deps -r $<
	touch $@
.peers/.done: requirements/peers.txt requirements/isolated.txt | .venv/.done
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python --upgrade --target .peers -r $<
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .peers/isolated -r requirements/isolated.txt
	touch $@

setup: .venv/.done
peers: .peers/.done
frameworks: .venv-frameworks/.done .peers/previous/.done

train: setup
	$(BIN)/rlpack train $(ARGS)

test: setup peers .venv-frameworks/.done
	$(BIN)/pytest -n $(JOBS) --dist worksteal $(ARGS)
	.venv-frameworks/bin/pytest -n $(JOBS) --dist worksteal -m frameworks tests/integrations

test-slow: setup
	$(BIN)/pytest -n $(JOBS) --dist worksteal -m slow $(ARGS)

test-oldest: frameworks
	.venv-frameworks/bin/pytest -n $(JOBS) --dist worksteal tests/actor $(ARGS)
	PYTHONPATH=.peers/previous .venv-frameworks/bin/pytest -n $(JOBS) --dist worksteal -m frameworks -k verl tests/integrations

test-sglang: setup .venv-sglang/.done
	$(BIN)/python -c "from tests.conftest import SMOL; from rlpack.models.hub import model_folder; model_folder(SMOL)"
	HF_HUB_OFFLINE=1 $(OFFLINE) $(BIN)/pytest -m sglang tests/sglang_on_cpu $(ARGS)

verl-job: frameworks
	$(OFFLINE) .venv-frameworks/bin/pytest -m verl_job tests/verl_on_cpu $(ARGS)

docs: setup
	$(BIN)/python docs/build_api.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup peers
	$(BIN)/python -m benchmarks.actor $(ARGS)

# These two use the Python at hand, which needs torch, Triton, transformers, megatron-core and pytest.
test-gpu:
	$(PYTHON) -m pytest tests/test_gpu.py $(ARGS)

bench-gpu:
	test -d .peers/verl || $(PYTHON) -m pip install --quiet --no-deps --ignore-requires-python --target .peers verl==0.10.0 prefix-grouper==0.0.1.post1
	$(PYTHON) -m benchmarks.gpu $(ARGS)
