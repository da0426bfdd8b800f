PYTHON ?= python3
VENV ?= .venv
UPSTREAM = .sweep/upstream
FAST = .venv-fast
BIN = $(VENV)/bin
INSTALL = $(BIN)/uv pip install --quiet --compile-bytecode

.PHONY: verify test test-fast lint wheel sweep hunt bench docs clean

verify: $(VENV)/.ready
	$(BIN)/moepad verify $(ARGS)

test: $(VENV)/.ready
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

test-fast: $(FAST)/.ready
	$(FAST)/bin/python -m pytest --numprocesses 2 -m "not fault and not needs_vllm" \
		tests/preflight tests/tools/test_hunt.py \
		$(addprefix tests/shared/test_,padding.py plan.py settings.py) \
		$(addprefix tests/audit/test_,status_url.py deployment.py) \
		tests/harness/test_reports.py $(ARGS)

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p moepad -p tools
	$(BIN)/mypy ci/*.py
	$(BIN)/lint-imports --no-cache

wheel: $(BIN)/uv
	rm -rf build
	$(BIN)/uv build --quiet --wheel --python $(BIN)/python

sweep: $(BIN)/uv
	$(BIN)/python -m tools.sweep --uv $(BIN)/uv $(ARGS)

hunt: $(VENV)/.ready
	$(BIN)/python -m tools.hunt $(ARGS)
	$(MAKE) docs

# $(VENV) holds PyPI's vLLM, which is built for CUDA. So this lane uses the ROCm image's own Python.
ifeq ($(LANE),mi355x)
bench:
	$(PYTHON) -m tools.bench --lane mi355x $(ARGS)
else ifdef ONLY
bench: $(VENV)/.ready
	$(BIN)/python -m tools.bench --only $(ONLY) --save reports/bench.json $(ARGS)
	$(BIN)/python -m tools.bench.store reports/bench.json
	$(MAKE) docs
else
bench: $(VENV)/.ready $(UPSTREAM)/.ready
	$(BIN)/python -m tools.bench --upstream $(UPSTREAM)/bin/python $(LANE:%=--lane %) \
		--save reports/bench.json $(ARGS)
	$(BIN)/python -m tools.bench.commands reports/bench.json
	$(BIN)/python -m tools.bench.store reports/bench.json
	$(MAKE) docs
endif

docs: $(VENV)/.ready
	$(BIN)/python -m tools.pages

clean:
	rm -rf $(VENV) $(FAST) .sweep build dist reports *.egg-info

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.ready: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing vLLM and the development tools into $(VENV) (about 8 GB)..."
	$(INSTALL) --python $(BIN)/python --constraint constraints.txt --editable ".[dev]"
	touch $@

$(FAST)/.ready: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(FAST)
	$(INSTALL) --python $(FAST)/bin/python --constraint constraints.txt pytest-xdist \
		--editable ".[hub,test]"
	touch $@

$(UPSTREAM)/.ready: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(UPSTREAM)
	$(INSTALL) --python $(UPSTREAM)/bin/python vllm==0.35.0 --editable .
	touch $@
