PYTHON ?= python3
VENV ?= .venv
UPSTREAM = .sweep/upstream
BIN = $(VENV)/bin
INSTALL = $(BIN)/uv pip install --quiet --compile-bytecode

.PHONY: verify test lint wheel sweep hunt bench docs clean

verify: $(VENV)/.ready
	$(BIN)/moepad verify $(ARGS)

test: $(VENV)/.ready
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p moepad
	$(BIN)/mypy ci/*.py
	$(BIN)/lint-imports --no-cache

wheel: $(BIN)/uv
	rm -rf build
	$(BIN)/uv build --quiet --wheel --python $(BIN)/python

sweep: $(BIN)/uv
	$(BIN)/python ci/sweep.py --uv $(BIN)/uv $(ARGS)

hunt: $(VENV)/.ready
	$(BIN)/python ci/hunt.py $(ARGS)

bench: $(VENV)/.ready $(UPSTREAM)/.ready
	$(BIN)/python -m moepad.bench --upstream $(UPSTREAM)/bin/python $(ARGS)

docs: $(VENV)/.ready
	$(BIN)/python ci/fix_index.py > docs/fixes.md
	$(BIN)/python ci/rule_tables.py > docs/padding-rules.md

clean:
	rm -rf $(VENV) .sweep build dist reports *.egg-info

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.ready: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing vLLM and the development tools into $(VENV) (about 8 GB)..."
	$(INSTALL) --python $(BIN)/python --constraint constraints.txt --editable ".[dev]"
	touch $@

$(UPSTREAM)/.ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(UPSTREAM)
	$(INSTALL) --python $(UPSTREAM)/bin/python vllm==0.35.0 --editable .
	touch $@
