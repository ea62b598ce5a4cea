PYTHON ?= python3
BIN := .venv/bin
NOTEBOOKS ?= $(filter-out %_index.ipynb,$(sort $(wildcard tutorials/*.ipynb)))
OLDEST := tests/batch tests/contract tests/core tests/plumbing tests/test_torch.py

.PHONY: demo lint test test-slow test-oldest docs bench mutants scores tutorials notebooks gpu package

# The demo and the tutorials need less than the test suite, so each has its own stamp.
.venv/demo.stamp: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install 'torch>=2.14,<2.16' -e '.[plot]'
	touch $@

.venv/tutorials.stamp: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install 'torch>=2.14,<2.16' -e '.[tutorials]'
	touch $@ .venv/demo.stamp

.venv/dev.stamp: pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@ .venv/demo.stamp

demo: .venv/demo.stamp
	$(BIN)/rlloss train sac --env Pendulum-v1 --preset pendulum --out runs/demo-$$(date +%Y%m%d-%H%M%S)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow'

test-slow: .venv/dev.stamp
	$(BIN)/pytest -n 2 --dist worksteal -m slow

# The oldest torch that the package allows, in an environment of its own. It downloads several gigabytes.
.venv-oldest/stamp: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install 'torch==2.11.*' pytest-xdist -e '.[plot,testing]' 'gymnasium[classic-control]'
	touch $@

test-oldest: .venv-oldest/stamp
	.venv-oldest/bin/pytest -n 2 --dist worksteal -m 'not slow' $(OLDEST)
	.venv-oldest/bin/pytest -n 2 --dist worksteal tests/compiler

docs: .venv/dev.stamp
	$(BIN)/sphinx-build -q -W --keep-going docs docs/_build/html

bench: .venv/dev.stamp
	$(BIN)/python -m tests.benchmarks

scores: .venv/dev.stamp
	$(BIN)/python -m tests.scores

mutants: .venv/dev.stamp
	$(BIN)/python -m tests.mutants

# The server's root is the checkout, so that the notebooks' links to docs/ work.
tutorials: .venv/tutorials.stamp
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter lab --LabApp.default_url=/lab/tree/tutorials/00_index.ipynb $(LAB)

notebooks: .venv/tutorials.stamp
	PATH="$(CURDIR)/$(BIN):$$PATH" OMP_NUM_THREADS=1 $(BIN)/jupyter execute --inplace $(NOTEBOOKS)

# With the Python at hand, since a GPU machine usually has its own build of torch.
gpu:
	$(PYTHON) -m pytest --cuda real tests/cuda
	$(PYTHON) -m pytest -m cuda tests/functional
	$(PYTHON) -m tests.benchmarks --device cuda gae updates compiled recurrent end_to_end language

package:
	PYTHON=$(PYTHON) sh tests/check_package.sh
