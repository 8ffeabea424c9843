PYTHON ?= python3
BIN := .venv/bin
# Most tests wait on a broker or a lease, so more workers than cores pay off. Many more stall them.
PYTEST_ARGS ?= -n 7 --dist worksteal
# Tests start thousands of processes, and each would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo dashboard servers test test-quick test-lowest test-upgrade lint conformance bench chaos

demo: .venv/installed
	$(BIN)/python examples/orders/demo.py
	@echo; echo 'Next: "make dashboard" fills the dashboard with live traffic, and prints its address.'

dashboard: .venv/installed
	$(BIN)/python examples/orders/traffic.py

servers: .venv/installed-dev
	$(BIN)/python -m tests.servers

test: servers
	$(BIN)/pytest $(PYTEST_ARGS)

test-quick: PYTEST_ARGS = -n 6 --dist worksteal
test-quick: .venv/installed-dev
	$(BIN)/pytest --quick -rfE $(PYTEST_ARGS)

test-lowest: .venv-lowest/installed
	.venv-lowest/bin/python -m tests.servers
	.venv-lowest/bin/pytest $(PYTEST_ARGS)

test-upgrade: PYTEST_ARGS = -n 4 --dist worksteal
test-upgrade: servers
	$(BIN)/pytest tests/upgrade/live $(PYTEST_ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

conformance: .venv/installed-dev
	$(BIN)/python -m conformance $(CONFORMANCE_ARGS)

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks

chaos: .venv/installed-dev
	$(BIN)/python -m chaos $(CHAOS_ARGS)

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[web]'
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ .venv/installed

.venv-lowest/installed: pyproject.toml tests/lowest.py | $(BIN)/pip
	$(BIN)/python -m venv --clear .venv-lowest
	$(BIN)/python -m tests.lowest > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --disable-pip-version-check --no-compile \
		--constraint .venv-lowest/constraints.txt --editable '.[test]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed; try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
