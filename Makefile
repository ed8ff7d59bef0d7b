PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests start hundreds of processes, and each would compile the library again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo dashboard test lint docs bench chaos partitions soak simulate redis

demo: $(VENV)/.library
	@$(BIN)/tickwright demo $(ARGS)

dashboard: $(VENV)/.dashboard
	@$(BIN)/tickwright dashboard --demo --open --port 0 $(ARGS)

test: $(VENV)/.test redis
	$(BIN)/pytest -q -n 3 $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: $(VENV)/.bench redis
	PYTHONPATH=tests:tests/support $(BIN)/python benchmarks/run.py $(ARGS)

chaos: $(VENV)/.test redis
	PYTHONPATH=tests:tests/support $(BIN)/python -m chaos.run $(ARGS)

partitions: $(VENV)/.test redis
	PYTHONPATH=tests:tests/support unshare --net --mount $(BIN)/python -m chaos.namespaces $(ARGS)

soak: $(VENV)/.test redis
	PYTHONPATH=tests:tests/support $(BIN)/python -m chaos.soak $(ARGS)

simulate: $(VENV)/.test
	@PYTHONPATH=tests:tests/support $(BIN)/python -m simulation.run $(ARGS)

redis:
	@sh tests/install-redis.sh

$(VENV)/.library: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --disable-pip-version-check -e .
	@touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.docs $(VENV)/.bench $(VENV)/.dashboard: $(VENV)/.%: $(VENV)/.library
	$(BIN)/pip install -q --disable-pip-version-check -e '.[$*]'
	@touch $@
