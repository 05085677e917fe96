# make demo [PHOTOS=folder]               the photo pipeline, and its rate
# make test [ARGS="-k shuffle"]           the tests, except the slow ones
# make test-slow                          the tests that take about a second or more each
# make test-all                           the tests that need torch, JAX, Ray, TensorFlow or `weed` (several GB)
# make lint                               ruff, mypy and the import layers
# make bench [ARGS="jpeg"] [PHOTOS=...]   Headrace beside its peers (installs torch: several GB)
# make bench ARGS="stages --only pack"    single stages beside plain generators
# make bench-gpu [ARGS=...] [PHOTOS=...]  the CUDA tests and GPU workloads (installs what test-all does)
# make soak [ARGS="--seed 500"]           random pipelines under 1,000 random faults
#
# Each installs what it needs under .venv/, apart for each version of $(PYTHON).

# Without bytecode, every pool of workers would compile the project anew.
unexport PYTHONDONTWRITEBYTECODE

PYTHON ?= python3
# TensorFlow and h5py have no build for 3.15. Under pyenv, .python-version would decide otherwise.
PYTHON_314 ?= PYENV_VERSION=3.14 python3.14

VERSION := $(shell $(PYTHON) -c 'import sys; v = sys.version_info[:2]; print("%d.%d" % v if v >= (3, 14) else "")')
ifeq ($(VERSION),)
$(error Headrace needs Python 3.14 or later, but `$(PYTHON) -V` says "$(shell $(PYTHON) -V 2>&1)". \
	Name a newer one, as in: make test PYTHON=python3.14)
endif

VENV := .venv/$(VERSION)
BENCH := .venv/$(VERSION)-bench
DEMO := .venv/$(VERSION)-demo
HEAVY := .venv/3.14-heavy
INSTALL := -m pip install --quiet --disable-pip-version-check
EXTRAS := image,audio,video,tables,tfrecord,remote,ui
PYTEST := $(VENV)/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal --ignore tests/heavy
WITH_TORCH := tests/pipeline/test_tensors.py tests/stages/image/test_crop_distribution.py

.PHONY: demo test test-slow test-all soak lint bench bench-gpu

demo: $(DEMO)/project.stamp
	$(DEMO)/bin/python examples/photos.py $(if $(PHOTOS),"$(PHOTOS)")

test: $(VENV)/test.stamp
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/test.stamp
	$(PYTEST) -m slow $(ARGS)

test-all: $(HEAVY)/heavy.stamp
	$(HEAVY)/bin/python -m pytest tests/heavy $(WITH_TORCH) $(ARGS)

soak: $(VENV)/test.stamp
	$(VENV)/bin/python -m tests.soak $(ARGS)

lint: $(VENV)/lint.stamp
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

bench: $(BENCH)/bench.stamp
	PHOTOS="$(PHOTOS)" $(BENCH)/bin/python -m benchmarks $(ARGS)

bench-gpu: $(HEAVY)/heavy.stamp
	$(HEAVY)/bin/python -m benchmarks.gpu $(if $(PHOTOS),--photos "$(PHOTOS)") $(ARGS)

$(DEMO)/project.stamp: EXTRAS := image
$(HEAVY)/project.stamp: override PYTHON := $(PYTHON_314)
$(addsuffix /project.stamp,$(VENV) $(DEMO) $(HEAVY) $(BENCH)): pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python $(INSTALL) --editable ".[$(EXTRAS)]"
	@touch $@

$(VENV)/test.stamp $(VENV)/lint.stamp: $(VENV)/project.stamp
$(HEAVY)/heavy.stamp: $(HEAVY)/project.stamp
$(BENCH)/bench.stamp: $(BENCH)/project.stamp
$(VENV)/test.stamp $(VENV)/lint.stamp $(HEAVY)/heavy.stamp $(BENCH)/bench.stamp:
	$(@D)/bin/python $(INSTALL) --group $(basename $(@F))
	@touch $@
