PYTHON ?= python3
PIP_ARGS ?= --quiet
PYTEST_ARGS ?= -n 2 --dist loadfile --no-loadscope-reorder --durations 25

OLDEST_FILES = kernels/test_* compute/test_* comm/test_link* comm/test_lockstep comm/test_one_rank_alone comm/test_peer_opening \
	comm/test_cuda_stand_ins ops/test_compile* ops/test_attention_cuda ops/test_head_loss nn/test_guards nn/test_*checkpoints \
	models/test_* models/io/test_* integrations/test_* cli/test_models docs/test_examples
OLDEST_TESTS ?= $(wildcard $(OLDEST_FILES:%=tests/%.py))
# The cases of a test in these lean on the same names, so there one of each runs.
OLDEST_ONE_CASE = compute/test_first_use compute/test_cublas compute/test_grouped comm/test_link_measuring comm/test_lockstep \
	models/test_expert_blocks models/test_fused_lora models/test_decoding models/test_rotary models/test_replaced_code \
	models/test_pinned models/io/test_as_transformers integrations/test_peft integrations/test_trl

.PHONY: demo test test-all test-oldest coverage lint

demo: .venv/installed
	.venv/bin/tp-triton check

# One case of each quick test, in every part of the project.
test: .venv/installed
	.venv/bin/python -m pytest $(PYTEST_ARGS) --part quick

# All that `test` leaves out.
test-all: .venv/installed
	.venv/bin/python -m pytest $(PYTEST_ARGS) --part rest

# The other end of the supported versions. To save time, only the tests that lean on private or changing names.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest $(PYTEST_ARGS) -m "oldest or not (slow or hub)" $(OLDEST_TESTS) \
		$(OLDEST_ONE_CASE:%=--one-case=tests/%.py)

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
