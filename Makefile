PYTHON ?= python3
PIP_ARGS ?= --quiet
PYTEST_ARGS ?= -n 2 --dist loadfile --no-loadscope-reorder --durations 25

OLDEST_FILES = machine_code launch_path replay kernels* peer_kernel peer_opening rotary head_loss link* compile* cuda_stand_ins attention_cuda storage* released models* train*
OLDEST_TESTS ?= $(wildcard $(OLDEST_FILES:%=tests/test_%.py))

.PHONY: demo test test-oldest coverage lint

demo: .venv/installed
	.venv/bin/tp-triton check

test: .venv/installed
	.venv/bin/python -m pytest $(PYTEST_ARGS)

# The other end of the supported versions. To save time, only the tests that lean on private or changing names.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest $(PYTEST_ARGS) -m "oldest or not (slow or hub)" $(OLDEST_TESTS)

coverage: .venv/installed
	.venv/bin/coverage run -m pytest $(PYTEST_ARGS)
	.venv/bin/coverage combine --quiet
	.venv/bin/coverage report

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install $(PIP_ARGS) --editable ".[dev]"
	touch $@

.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install $(PIP_ARGS) --editable ".[test]" "torch==2.11.*" "transformers==5.17.*"
	touch $@
