VENV := .venv
# The system's Python, if its version suits and has venv and its headers. Unlike pyenv's, it is built with profile-guided
# optimisation, and most of the tests' time is spent in the interpreter.
IS_SUITABLE := import ensurepip, sys, sysconfig; open(sysconfig.get_config_h_filename()); \
	assert 10 <= sys.version_info.minor <= 13
PYTHON ?= $(shell /usr/bin/python3 -c '$(IS_SUITABLE)' 2>/dev/null && echo /usr/bin/python3 || echo python3)
PYTHON_ENV := $(VENV)/.installed
TENSORFLOW_ENV := $(VENV)/tensorflow/.installed
PYTEST := $(VENV)/bin/python -m pytest
# These tests spend much of their time waiting for timeouts and saves, so it takes three to keep two cores busy.
SEVERAL_AT_ONCE := --numprocesses=3 --dist=loadfile --no-loadscope-reorder
# Folders with long files come first, so that the processes end together.
CHECKPOINT_TESTS := tests/loop tests/accelerate tests/integrations tests/checkpoint
AGENT_TESTS := tests/agent tests/strategy tests/servers/test_tasks.py tests/shards tests/api
PROCESS_TESTS := $(CHECKPOINT_TESTS) $(AGENT_TESTS) tests/manual tests/console tests/brain
HOST := $(shell rustc --print host-tuple 2>/dev/null)
CONTROLLER := --workspace --exclude flexor-kernels
# Installing again would replace the executable under the tests that run it.
AFTER_SETUP = $(MAKE) --assume-old=setup --assume-old=kernels

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help setup bench-llama bench-goodput wheel test-console test-newest test-wheel tensorflow test-servers test-deepfm bench-shards executable image generate demo lint check test test-processes test-cluster-and-kernels build-tests test-rust test-agent test-brain test-checkpoints test-cluster test-sizing drills soak simulate bench bench-checkpoints bench-crowd bench-jobs bench-shares bench-brain

help: ## List these targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 16

# Without bytecode, which PYTHONDONTWRITEBYTECODE keeps Python from writing, every import compiles its source again.
$(PYTHON_ENV): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q uv
	$(VENV)/bin/uv pip install -q --python $(VENV)/bin/python --compile-bytecode --group dev -e .
	$(VENV)/bin/uv pip install -q --python $(VENV)/bin/python --target $(VENV)/dlrover --group dlrover
	touch $@

$(TENSORFLOW_ENV): $(PYTHON_ENV)
	$(VENV)/bin/python -m venv --without-pip $(VENV)/tensorflow
	$(VENV)/bin/uv pip install -q --python $(VENV)/tensorflow/bin/python --compile-bytecode --group tensorflow
	touch $@

tensorflow: $(TENSORFLOW_ENV) ## Install TensorFlow in .venv/tensorflow, for examples/deepfm

# Static, so that it runs in any image. Naming the target keeps the flag away from build scripts and macros.
executable:
	@test -n "$(HOST)" || { echo "Rust 1.95 or later is needed: install it with rustup" >&2; exit 1; }
	RUSTFLAGS="-C target-feature=+crt-static" cargo build --locked --release -p flexor-cli --target $(HOST)
	install -D $(or $(CARGO_TARGET_DIR),target)/$(HOST)/release/flexor dist/flexor

setup: $(PYTHON_ENV) executable kernels ## Install flexor, its Python package and PyTorch in .venv
	$(VENV)/bin/python -m compileall -q python/flexor
	install dist/flexor $(VENV)/bin/flexor
	ln -sf flexor $(VENV)/bin/kubectl-flexor

wheel: $(PYTHON_ENV) ## Write a wheel with the executable, the package and the kernels to dist/
	$(VENV)/bin/uv build -q --wheel --out-dir dist

image: executable kernels ## Write dist/flexor-image.tar, tagged localhost/flexor:dev
	scripts/image.sh

generate: setup ## Regenerate the CRDs, deploy/ and the reference
	scripts/generate.sh

demo: setup ## Train a GPT on three local pods, through faults and resizes
	$(VENV)/bin/python examples/gpt/demo.py

lint: setup ## Run the formatters, linters and type checker, and check the generated files
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	scripts/tool.sh shellcheck scripts/*.sh .ci/run
	scripts/tool.sh actionlint .github/workflows/*.yml
	scripts/tool.sh helm lint --quiet charts/flexor
	scripts/generate.sh --check

test-rust: ## Test the controller's crates
	cargo test --locked $(CONTROLLER)

test-agent: setup ## Test the agent and the command line, with real processes and PyTorch
	$(PYTEST) $(SEVERAL_AT_ONCE) $(AGENT_TESTS)

test-brain: setup ## Test the simulator through the command line. `test-rust` has the allocator's tests
	$(PYTEST) tests/brain

test-checkpoints: setup ## Test checkpoints, the loop, auto_accelerate and the integrations, through faults and resizes
	$(PYTEST) $(SEVERAL_AT_ONCE) $(CHECKPOINT_TESTS)

test-newest: ## Run `test-agent` and `test-checkpoints` on the newest PyTorch, in .venv/newest
	$(MAKE) setup VENV=$(VENV)/newest
	$(VENV)/newest/bin/uv pip install --python $(VENV)/newest/bin/python --compile-bytecode --upgrade-package torch torch
	$(MAKE) test-agent test-checkpoints VENV=$(VENV)/newest

test-servers: setup tensorflow ## Test parameter-server jobs as processes, with real TensorFlow
	$(PYTEST) tests/servers/test_tensorflow.py

test-deepfm: setup tensorflow ## Train DeepFM through faults on real Kubernetes, which takes too long for `test`
	$(PYTEST) -rP tests/cluster/deepfm.py

test-console: setup ## Test the command line's verbs that need no cluster, and the dashboard in Chromium
	scripts/chromium.sh
	$(PYTEST) tests/console

test-wheel: setup ## Install the wheel, and from a git URL, away from the checkout. The second builds everything anew
	$(PYTEST) tests/console/installs.py

test-cluster: setup ## Test the operator on real Kubernetes
	$(PYTEST) tests/cluster

test-sizing: setup ## Let the brain size jobs on real Kubernetes, which takes too long for `test`
	$(PYTEST) tests/cluster/sizing.py

drills: setup ## Fail nodes, the operator and the API server on real Kubernetes, which takes too long for `test`
	$(PYTEST) tests/cluster/drills.py

soak: setup ## Put one job through 200 random faults and look for leaks, and run the tests that are marked as soaks
	$(PYTEST) -rP -m soak tests/agent/soak.py $(CHECKPOINT_TESTS) $(AGENT_TESTS)
	$(PYTEST) -m soak tests/cluster

simulate: ## Drive the coordinator, the journal and the keepers through 10,000 seeds of faults; `test` has the first few
	FLEXOR_TEST_SEEDS=0..10000 cargo test --locked $(CONTROLLER) --test simulation
	FLEXOR_TEST_SEEDS=0..10000 cargo test --locked --release -p flexor-checkpoint --lib simulation

check: lint test-rust test-brain test-agent ## Lint, and the controller's tests that need no cluster

# The tests of processes and pods wait part of the time, and work that only computes gets what they leave. The tests of
# processes leave little, so only what has no timeout to run into goes beside them.
test: setup ## All but the soaks, the drills, TensorFlow and what needs a GPU
	scripts/chromium.sh
	scripts/beside.sh "$(AFTER_SETUP) build-tests lint" $(AFTER_SETUP) test-processes test-cluster-and-kernels test-rust

test-cluster-and-kernels:
	scripts/beside.sh "$(AFTER_SETUP) test-kernels" $(AFTER_SETUP) test-cluster

test-processes: setup
	$(PYTEST) $(SEVERAL_AT_ONCE) $(PROCESS_TESTS)

build-tests:
	cargo test --locked $(CONTROLLER) --no-run
	cargo test --locked -p flexor-kernels --no-run

bench: setup ## Time faults and joins beside torchrun
	$(VENV)/bin/python benchmarks/recovery/run.py

bench-llama: setup ## Time a transformers Llama's recovery beside torchrun: 1.1B with a GPU, and small without
	$(VENV)/bin/python benchmarks/recovery/llama.py

bench-goodput: setup ## Measure goodput under a fault every 30 s, beside torchrun, DLRover and torchft
	$(VENV)/bin/uv pip install -q --python $(VENV)/bin/python --target $(VENV)/torchft --group torchft
	$(VENV)/bin/uv pip install -q --python $(VENV)/bin/python --target $(VENV)/torchft --no-deps torchft==0.2.0
	$(VENV)/bin/python benchmarks/recovery/goodput.py

bench-checkpoints: setup ## Time saves and loads beside a bare copy, and with a GPU what a snapshot adds to a step
	$(VENV)/bin/flexor run benchmarks/checkpoint/cpu.py
	for size in "102 100" "1024 1000" "1024 10000"; do set -- $$size; \
		$(VENV)/bin/flexor run benchmarks/checkpoint/cpu.py --no-peers --mib=$$1 --tensors=$$2 || exit; done
	$(VENV)/bin/flexor run --nproc-per-node=2 benchmarks/checkpoint/checks.py
	$(VENV)/bin/python benchmarks/checkpoint/tensors.py
	$(VENV)/bin/python benchmarks/checkpoint/exchange.py
	if command -v nvidia-smi >/dev/null; then \
		$(VENV)/bin/flexor run benchmarks/checkpoint/gpu.py && $(VENV)/bin/python benchmarks/checkpoint/nodes.py; fi

bench-crowd: ## Time the coordinator's share of a recovery among 4,096 agents
	ulimit -n 10000 && cargo run --locked --release -p flexor-rendezvous --example crowd

bench-jobs: setup ## Time the operator with 100 and 1,000 jobs of 10 pods, against a real API server
	$(VENV)/bin/python benchmarks/scale/jobs.py

bench-shares: setup ## Time a job with one pool at half speed, with even and with weighted shares
	$(VENV)/bin/python benchmarks/strategy/shares.py --sleep=0.03 --steps=20

bench-shards: setup ## Time an epoch with one slow worker beside an even split, and the queue of shards itself
	$(VENV)/bin/python benchmarks/shards/run.py

bench-brain: setup ## Time decisions for 1,000 jobs. With POLLUX=folder, also replay that benchmark beside Tiresias
	cargo run --locked --release -p flexor-brain --example decide
	$(if $(POLLUX),$(VENV)/bin/python benchmarks/brain/pollux.py "$(POLLUX)")

include make/kernels.mk
include make/nccl.mk
