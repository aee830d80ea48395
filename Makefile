PYTHON ?= python3
VENV ?= .venv
PORT ?= 4200
REFERENCE := .venv-reference
KUBERNETES := .kubernetes
CONDA ?= $(firstword $(shell command -v micromamba || command -v mamba || command -v conda))
FROM_CONDA_FORGE = $(or $(CONDA),$(error $@ comes from conda-forge: install micromamba, mamba or conda)) \
	create --quiet --yes --override-channels --channel conda-forge
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
PYTEST := $(BIN)/python -m pytest --dist worksteal -rfEs
NO_COMPILER := Warning: libtpu, the TPU compiler, could not be installed. Plans only lower their programs, and the tests of compiled plans are skipped.

# The tests start hundreds of Pythons, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install quickstart server test test-full test-extra test-real-models lint docs constraints

install: $(VENV)/.installed

quickstart: install
	$(BIN)/podtune run quickstart --set evaluate.max_new_tokens=40 \
		--set 'evaluate.prompts=["Hi. The toaster I bought last week will not heat up. This is urgent!"]'

# A Prefect server, podtune's deployments and a worker, until Ctrl-C.
server: export PREFECT_API_URL = http://127.0.0.1:$(PORT)/api
server: install
	@exec $(BIN)/python -m flows.local_server

test: install
	$(PYTEST) -n 2 -m "not full"

# What `make test` leaves out: comparisons with PyTorch, sshd, Kubernetes, a browser, a real model, installations
# and whatever else takes over five seconds.
# Many of these wait on other processes, so it takes three at a time to keep two cores busy.
test-full: install $(REFERENCE)/.installed $(KUBERNETES)/bin/kube-apiserver
	$(PYTEST) -n 3 -m "full and not extra" --durations 10

# Costly variants of those tests, for which CI has no time.
test-extra: install $(REFERENCE)/.installed
	$(PYTEST) -n 2 -m extra

# Real models are trained, served and compared with PyTorch, which takes too long for CI.
test-real-models: install $(REFERENCE)/.installed
	$(BIN)/python -m pytest -rP benchmarks/real_models.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python -m docs.make_recipe_page

constraints: install
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra tpu --extra serve --extra benchmarks --extra gke --extra gpu-compiler --group dev \
		--no-header --no-annotate pyproject.toml -o constraints.txt

# libtpu is built for x86-64 Linux only, and some registries do not serve it. Everything else works without it.
$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/uv || { $(PYTHON) -m venv $(VENV) && $(BIN)/python -m pip install --quiet -c constraints.txt uv; }
	$(INSTALL) --python $(VENV) -c constraints.txt -e '.[serve,benchmarks,gke,gpu-compiler]' --group dev
	@$(INSTALL) --python $(VENV) -c constraints.txt libtpu || echo '$(NO_COMPILER)' >&2
	touch $@

# PyTorch has a venv of its own, so that it cannot hide a missing import. pip, not uv: it honours a local CPU build.
$(REFERENCE)/.installed: constraints-reference.txt | $(VENV)/.installed
	$(PYTHON) -m venv $(REFERENCE)
	$(REFERENCE)/bin/python -m pip install --quiet --no-deps -c constraints-reference.txt torch
	$(INSTALL) --python $(REFERENCE) -c constraints-reference.txt torch transformers peft trl pillow lm-eval
	touch $@

# The control plane that the tests of `compute.target: gke` start.
$(KUBERNETES)/bin/kube-apiserver:
	$(FROM_CONDA_FORGE) --prefix $(CURDIR)/$(KUBERNETES) kubernetes-server=1.34.3 etcd=3.4.16

# CI's Python. It is built with profile-guided optimisation, and imports in a quarter less time than pyenv's default build.
.python/bin/python:
	$(FROM_CONDA_FORGE) --prefix $(CURDIR)/.python python=3.11.17
