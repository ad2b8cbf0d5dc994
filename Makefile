BIN := .venv/bin
UV := $(if $(shell uv --version 2>/dev/null),uv,.venv/uv/bin/uv)
export UV_SYSTEM_CERTS := 1

.PHONY: demo quick test lint install lock

demo: install
	$(BIN)/antiphon train speech

test: install .venv/oracles
	$(BIN)/pytest $(ARGS)

quick: install .venv/oracles
	$(BIN)/pytest -m "not cluster and not slow" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

lock: install
	$(UV) pip compile --quiet pyproject.toml --all-extras --group dev --no-header --no-annotate -o requirements.lock

# Bytecode is compiled now, or each of a run's processes would do it at its first import.
.venv/installed: requirements.lock pyproject.toml .python-version
	$(UV) --version || python3 -m pip install --quiet --target .venv/uv uv
	$(UV) venv --quiet --allow-existing .venv
	$(UV) pip sync --python $(BIN)/python --compile-bytecode requirements.lock
	$(UV) pip install --python $(BIN)/python --quiet --no-deps --editable .
	touch $@

# The servers have no builds for our Python. Tests import only their Python files, which run on it.
.venv/oracles: oracles.lock | .venv/installed
	rm -rf $@
	$(UV) pip install --python $(BIN)/python --python-version 3.12 --quiet --no-deps --target $@ -r oracles.lock
