# Each target first installs its dependencies into .venv. ARGS is passed to the program that it runs.

PYTHON ?= python3.15
BIN := .venv/bin
ALL_EXTRAS := .[redis,demo,prometheus,opentelemetry]
# Each file stays in one process, so its servers start once. ARGS='-n 0' runs serially.
PYTEST := $(BIN)/python -m pytest -ra -n 2 --dist loadfile

.PHONY: help demo test test-fast lint bench
help:
	@echo "make demo       serve the demo on 127.0.0.1:8000   (ARGS='--port 9000 --workers 4')"
	@echo "make test       run the tests                      (ARGS='tests/client -x')"
	@echo "make test-fast  run the tests that need no server or browser"
	@echo "make lint       check style, types and imports"
	@echo "make bench      benchmark against the peers        (ARGS=all)"

demo: .venv/has-demo
	$(BIN)/python -m ratelimit_asgi demo $(ARGS)

test: .venv/has-test
	$(PYTEST) $(ARGS)

test-fast: .venv/has-test
	$(PYTEST) -m "not server" $(ARGS)

# mypy reads the types of the libraries that the tests install.
lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# The benchmarks install the dependency group `bench` themselves, into .peers.
bench: | $(BIN)/pip
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	@command -v $(PYTHON) >/dev/null || \
		{ echo "$(PYTHON) is not on PATH. Name your Python 3.15: make PYTHON=/path/to/python ..."; exit 1; }
	$(PYTHON) -m venv .venv

.venv/has-demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[redis,demo]'
	@touch $@

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '$(ALL_EXTRAS)' --group $*
	@touch $@
