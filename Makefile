PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= -n 2 --dist loadfile
OLDEST_PYTHON ?= python3.12
TRL_VERSION := 1.20.0
RUN_DIR ?= runs/sentiment-$(shell date +%Y%m%d-%H%M%S)

.PHONY: install quickstart lint test test-all test-vllm test-gpu test-oldest test-nemo bench bench-gpu bench-engines bench-server bench-growth

install: $(VENV)/.installed $(VENV)/trl/trl-$(TRL_VERSION).dist-info

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The tests read TRL's chat templates. TRL needs numpy 2 and PyTriton numpy 1, so it is only unpacked, off the path.
$(VENV)/trl/trl-$(TRL_VERSION).dist-info: | $(VENV)/.installed
	rm -rf $(VENV)/trl
	$(BIN)/pip install --quiet --no-deps --target $(VENV)/trl trl==$(TRL_VERSION)

quickstart: install
	$(BIN)/aligner run --config-name sentiment 'run_dir="$(RUN_DIR)"'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# OpenEnv and GEM bring over a hundred packages, and GEM's ANTLR would break Hydra, so they stay apart.
.venv-agents/.installed: tests/environments/requirements.txt
	$(PYTHON) -m venv .venv-agents
	.venv-agents/bin/pip install --quiet --requirement $<
	touch $@

test: install .venv-agents/.installed
	$(BIN)/pytest $(WORKERS) -m 'not full and not vllm'

test-all: install .venv-agents/.installed
	$(BIN)/pytest $(WORKERS) -m 'not vllm'

# VLLM names a vLLM program, in an environment of its own.
test-vllm: install
	@command -v '$(VLLM)' >/dev/null || { echo "Set VLLM to a vllm program: make test-vllm VLLM=PATH" >&2; exit 2; }
	VLLM='$(VLLM)' $(BIN)/pytest $(WORKERS) -m vllm

test-gpu: install
	TEST_ON_GPU=1 $(BIN)/pytest tests/backends/test_layouts.py tests/backends/hf/test_optimizer_offload.py tests/launch/test_layouts.py \
		tests/selftest/test_main.py -m 'not vllm'

.venv-oldest/image/.installed: tests/oldest-image.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest/image
	.venv-oldest/image/bin/pip install --quiet --requirement $<
	touch $@

# aligner is installed as on a cluster: from the offline bundle, beside an image.
test-oldest: .venv-oldest/image/.installed
	rm -rf .venv-oldest/bundle .venv-oldest/env
	.venv-oldest/image/bin/python examples/scripts/bundle.py .venv-oldest/bundle --extra math --extra wandb
	.venv-oldest/image/bin/python .venv-oldest/bundle/install.py .venv-oldest/env
	.venv-oldest/image/bin/pip install --quiet --no-deps --target .venv-oldest/env/trl trl==$(TRL_VERSION)
	.venv-oldest/env/bin/python -m pytest $(WORKERS) -m 'not full and not vllm'

# TRL needs numpy 2 and PyTriton numpy 1, so each of the two releases of TRL has an environment of its own.
.venv-trl-%/.installed: benchmarks/trl-%-requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

# WORKLOADS names some of those in benchmarks/workload.py.
bench: install .venv-trl-ppo/.installed .venv-trl-grpo/.installed
	$(BIN)/python benchmarks/versus_trl.py $(WORKLOADS)

bench-gpu: install .venv-trl-ppo/.installed
	$(BIN)/python benchmarks/gpu_versus_trl.py --trl-python .venv-trl-ppo/bin/python

bench-engines: install
	$(BIN)/python benchmarks/running_ahead.py
	$(BIN)/python benchmarks/decoding.py '$(VLLM)'
	$(BIN)/python benchmarks/engine_speed.py '$(VLLM)'
	$(BIN)/python benchmarks/episodes.py
	$(BIN)/python benchmarks/episodes.py '$(VLLM)'

bench-server: install
	$(BIN)/python benchmarks/server_throughput.py
	$(BIN)/python benchmarks/reward_workers.py

bench-growth: install
	$(BIN)/python benchmarks/growth.py

# nemo-toolkit itself writes archives, in an environment of its own, and the tests read those.
.venv-nemo/.installed: tests/nemo/requirements.txt
	$(PYTHON) -m venv .venv-nemo
	.venv-nemo/bin/pip install --quiet --requirement $<
	touch $@

test-nemo: install .venv-nemo/.installed
	.venv-nemo/bin/python tests/nemo/write_archives.py .venv-nemo/archives
	NEMO_ARCHIVES=.venv-nemo/archives $(BIN)/pytest tests/nemo
