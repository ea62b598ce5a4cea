PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

# The demo needs far less than the test suite, so each has its own stamp.
.venv/demo.stamp: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install 'torch>=2.14,<2.16' -e '.[plot]'
	touch $@

.venv/dev.stamp: pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@ .venv/demo.stamp

demo: .venv/demo.stamp
	$(BIN)/rlloss train sac --env Pendulum-v1 --frames 10000

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -n 2
