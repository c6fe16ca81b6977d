PYTHON ?= $(firstword $(shell command -v python3.11) python3)
# More than the cores of a small machine, since the tests mostly wait on other processes.
JOBS ?= 3
# Some of Dynamo's sockets listen on every address, so it runs where there is only loopback.
BESIDE_DYNAMO = $(BIN)/python -m benchmarks.peers && scripts/loopback-only $(BIN)/python -m
# Where the benchmarks leave their JSON and plots.
RESULTS ?= .results

BIN := .venv/bin
export PATH := $(PATH):$(CURDIR)/.tools/bin
# Some images set this, and then every process would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help up test test-local test-compose test-real test-upgrade lint chaos bench docs lock setup etcd
.PHONY: test-mooncake bench-overhead bench-release bench-apis bench-scale bench-routing bench-goodput bench-costmodel
.PHONY: bench-autoscale

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

up: .venv/.runtime ## Run a cluster on this machine; pass flags in ARGS
	@scripts/get-etcd || true
	@exec $(BIN)/muster up $(ARGS)

test: test-local test-compose ## Run every test

# Files start in the order that tests/conftest.py gives them, and not by their number of tests.
test-local: setup ## Run the tests that need no Docker
	$(BIN)/pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder -rfEs --ignore tests/compose $(ARGS)

test-compose: .venv/.dev ## Run the compose stacks under load, or say why not
	$(BIN)/pytest -rfEs tests/compose $(ARGS)

test-real: setup ## Run real vLLM, SGLang and coding agents on the CPU; installs about 8 GB
	scripts/get-vllm
	scripts/get-sglang
	scripts/get-clients
	$(BIN)/pytest -rA --show-capture=stdout tests/real $(ARGS)

test-mooncake: setup ## Run their hand-offs over Mooncake on TCP; needs Linux and libibverbs
	scripts/get-vllm
	scripts/get-sglang
	$(BIN)/python -c 'from devengine import DEFAULT_MODEL as m, download as d; d.download(m)'
	scripts/loopback-only $(BIN)/pytest -rA --show-capture=stdout tests/real -k mooncake $(ARGS)

test-upgrade: setup ## Run the last release beside this tree, under load; needs git history
	$(BIN)/pytest -rA --show-capture=stdout tests/release/upgrade $(ARGS)

lint: .venv/.dev ## Check style, types and the import rules
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: setup ## Soak a cluster while its parts fail; ARGS="--seed 2 --engine sglang"
	$(BIN)/python -m tests.chaos $(ARGS)

bench: bench-overhead bench-release bench-apis bench-scale bench-routing bench-goodput bench-autoscale ## Reproduce the measured figures, in about two hours

bench-overhead: setup ## CPU and added latency, beside the Rust routers; ARGS="--only CASE" picks cases
	$(BIN)/python -m benchmarks.overhead --out $(RESULTS) $(ARGS)
	$(BESIDE_DYNAMO) benchmarks.overhead.dynamo

bench-release: setup ## The same beside release 0.1.0, which has no policy and no Messages
	$(BIN)/python -m benchmarks.overhead --out $(RESULTS) --beside 0ae26c8 --no-policy $(addprefix --only=,2kb 80kb token chat turn ttft)

bench-apis: setup ## The CPU for Messages and Responses; ARGS="--beside COMMIT" compares chat
	$(BIN)/python -m benchmarks.overhead.apis --out $(RESULTS) $(ARGS)

bench-scale: setup ## 100 and 1,000 workers, 10,000 streams, large bodies
	$(BIN)/python -m benchmarks.scale --out $(RESULTS)
	$(BIN)/python -m benchmarks.routing scale
	$(BIN)/python -m benchmarks.registry
	$(BIN)/python -m benchmarks.registry --stock
	$(BIN)/python -m benchmarks.clients

TRACES = $(if $(TRACE),--trace "$(TRACE)") $(if $(AGENTS),--agents "$(AGENTS)")
bench-routing: setup ## TTFT and cache hits; TRACE= (in Mooncake's format) and AGENTS= add traces by path
	$(if $(TRACE),,@echo "Skipping Mooncake's trace, since no TRACE=path was given")
	$(if $(AGENTS),,@echo "Skipping the coding agents' trace, since no AGENTS=path was given")
	@mkdir -p $(RESULTS)
	$(BIN)/python -m benchmarks.routing simulate $(TRACES)
	$(BESIDE_DYNAMO) benchmarks.routing replay $(TRACES) --plot $(RESULTS)/routing.png $(ARGS)

AZURE = $(if $(and $(AZURE_CODE),$(AZURE_CONV)),--azure-code "$(AZURE_CODE)" --azure-conv "$(AZURE_CONV)")
bench-goodput: setup ## Capacity and overload; AZURE_CODE=, AZURE_CONV= and AGENTS= add traces by path
	$(if $(AZURE),,@echo "Skipping Azure's traces, since AZURE_CODE=path and AZURE_CONV=path were not both given")
	$(if $(AGENTS),,@echo "Skipping the coding agents' trace, since no AGENTS=path was given")
	$(BIN)/python -m benchmarks.goodput simulate --out $(RESULTS) $(AZURE) $(if $(AGENTS),--agents "$(AGENTS)")
	$(BESIDE_DYNAMO) benchmarks.goodput replay --out $(RESULTS) $(AZURE) --workload shifting $(if $(AZURE),--workload azure-shifting) $(ARGS)
	$(BIN)/python -m benchmarks.goodput teams
	$(BIN)/python -m benchmarks.goodput.limits --out $(RESULTS)

bench-autoscale: setup ## GPU-hours over a day; DAY=path is a CSV file of its request rates
	$(if $(DAY),$(BIN)/python -m benchmarks.autoscale replay "$(DAY)" --out $(RESULTS) $(ARGS),@echo "Skipping the day, since no DAY=path was given")
	$(BIN)/python -m benchmarks.autoscale check

bench-costmodel: setup ## The devengine's batching against real vLLM and Dynamo's simulator; needs Linux
	scripts/get-vllm
	$(BIN)/python -m benchmarks.costmodel vllm
	$(BIN)/python -m benchmarks.costmodel mocker

docs: .venv/.dev ## Write the flags into docs/configuration.md
	$(BIN)/python -m tests.muster.reference

lock: .venv/.dev ## Pin what pyproject.toml asks for; ARGS=--upgrade moves existing pins
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --all-extras --group dev \
		--output-file requirements.txt $(ARGS) pyproject.toml

setup: .venv/.dev etcd ## Install all that the tests need, inside this folder

etcd:
	@scripts/get-etcd

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Muster needs Python 3.11 or newer: run make PYTHON=/path/to/python")'
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml requirements.txt | $(BIN)/pip
	@echo "Installing Muster into .venv"
	@$(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements.txt --editable .
	@touch $@

# uv is one of these tools, and installs the rest in a fraction of pip's time.
.venv/.dev: pyproject.toml requirements.txt | $(BIN)/pip
	@echo "Installing Muster and the development tools into .venv"
	@$(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements.txt uv
	@$(BIN)/uv pip install --quiet --python $(BIN)/python --requirement requirements.txt --editable .
	@touch .venv/.runtime $@
