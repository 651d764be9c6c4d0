KERNELS_LIBRARY := python/flexor/kernels/libflexor_kernels.so

.PHONY: kernels test-kernels sanitize-kernels bench-kernels
.PHONY: verify-experts experts-gpu experts-tests experts-large experts-nccl experts-bench

kernels: ## Build the kernels' library into the Python package
	cargo build --locked --release -p flexor-kernels
	install -C $(or $(CARGO_TARGET_DIR),target)/release/libflexor_kernels.so $(KERNELS_LIBRARY)

# The CPU cases are small, so further threads mostly spin.
test-kernels: kernels $(PYTHON_ENV) ## Test the kernels; without a GPU, compile them and test the rest
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest tests/kernels
	cargo test --locked -p flexor-kernels

# A GPU machine may have its own PyTorch and no Rust: it then uses those, and a library that was built elsewhere.
# To go on after a run that was out of time: SANITIZE_FLAGS="--only target/sanitize-kernels/remaining.txt"
sanitize-kernels: $(if $(HOST),kernels,$(KERNELS_LIBRARY)) ## Run every GPU test under compute-sanitizer (needs a GPU)
	PYTHONPATH=python$${PYTHONPATH:+:$$PYTHONPATH} $(if $(wildcard $(PYTHON_ENV)),$(VENV)/bin/python,python3) \
		tests/kernels/sanitize.py $(SANITIZE_FLAGS)

bench-kernels: kernels $(PYTHON_ENV) ## Measure the kernels' error and speed beside their peers (needs a GPU)
	$(VENV)/bin/python benchmarks/kernels/moe.py
	$(VENV)/bin/python benchmarks/kernels/expert_forms.py
	$(VENV)/bin/python benchmarks/kernels/fp8.py
	$(VENV)/bin/python benchmarks/kernels/attention.py
	$(VENV)/bin/python benchmarks/kernels/attention_options.py

# Without Rust, this takes the machine's own PyTorch, and the library and dist/flexor that `make setup` built elsewhere.
EXPERTS_PYTHON = PYTHONPATH=$(CURDIR)/python$${PYTHONPATH:+:$$PYTHONPATH} $(if $(HOST),$(VENV)/bin/python,python3)
EXPERTS_TESTS := $(patsubst %,tests/kernels/test_%.py,forms families fp8_layer fp8_products layer swap)
EXPERTS_AT_ONCE ?= 6

# A part that fails does not stop the others. Each can also be made alone.
verify-experts: ## Test every form of experts, also divided on NCCL, and time them (needs a GPU)
	$(MAKE) --keep-going experts-tests experts-large experts-nccl experts-bench

experts-gpu: $(if $(HOST),setup,$(KERNELS_LIBRARY))
	@$(EXPERTS_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no NVIDIA GPU")'

experts-tests: experts-gpu
	OMP_NUM_THREADS=1 $(EXPERTS_PYTHON) -m pytest --numprocesses=$(EXPERTS_AT_ONCE) -m "not large" $(EXPERTS_TESTS)

experts-large: experts-gpu
	$(EXPERTS_PYTHON) -m pytest -m large tests/kernels/test_forms.py tests/kernels/test_fp8_layer.py

experts-nccl: experts-gpu
	$(if $(HOST),,FLEXOR_TEST_EXECUTABLE=$${FLEXOR_TEST_EXECUTABLE:-$(CURDIR)/dist/flexor}) \
		$(EXPERTS_PYTHON) -m pytest --numprocesses=3 -k moe_layer tests/nccl

experts-bench: experts-gpu
	$(EXPERTS_PYTHON) benchmarks/kernels/expert_forms.py
	$(EXPERTS_PYTHON) benchmarks/kernels/fp8.py
