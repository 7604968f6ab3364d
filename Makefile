PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --constraints constraints.txt

.PHONY: demo test test-long lint chaos joiners soak bench bench-learning bench-operations bench-rollouts bench-services bench-sizing bench-scale bench-wide lock lock-peers

demo: .venv/installed
	@$(BIN)/headrace demo $(ARGS)

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not long" $(ARGS)

test-long: .venv/installed
	$(BIN)/pytest -m long $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos joiners soak: .venv/installed
	$(BIN)/python -m tests.long.$@ $(ARGS)

bench-scale: .venv/installed
	$(BIN)/python -m benchmarks.scale

bench: .venv/installed
	$(INSTALL) --quiet --group bench
	$(BIN)/python -m benchmarks.compare $(ARGS)

bench-learning bench-operations bench-rollouts bench-services bench-sizing bench-wide: .venv/installed
	$(INSTALL) --quiet --group bench
	$(BIN)/python -m benchmarks.$(@:bench-%=%) $(ARGS)

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --group dev --group bench --universal \
		--python-version 3.11 --no-annotate --no-header --output-file constraints.txt

lock-peers: $(BIN)/uv
	for peer in sb3 sbx reverb cpprb rllib; do \
		$(BIN)/uv pip compile --quiet --group peer-$$peer --python-version 3.11 --python-platform linux \
			--no-annotate --no-header --output-file benchmarks/peers/pins/$$peer.txt || exit; \
	done

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit("Headrace needs Python 3.11 or newer; try make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

.venv/installed: $(BIN)/uv pyproject.toml constraints.txt
	$(INSTALL) --editable '.[all]' --group dev
	@touch $@
