PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# The lab makes network namespaces, which needs root. Nothing that root runs writes here.
ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=NODEMESH_LAB_DIR,NODEMESH_TEST_SLOWDOWN,PYTEST_ADDOPTS)
PYTEST := $(ROOT) $(BIN)/python -B -m pytest -p no:cacheprovider
# Each file of benchmarks gets a process, and so a lab, of its own.
BENCH := $(PYTEST) -s --quiet
# Most of a test's time is spent waiting, so more labs than cores run side by side.
JOBS ?= 4
SIDE_BY_SIDE = --numprocesses=$(JOBS) --dist=loadfile --no-loadscope-reorder --quiet --progress
SUITES := tests/unit tests/programs tests/integration tests/e2e tests/real
SEED ?= $(shell date +%s)
FAULTS ?= 500
# Each file gets a lab of its own, or the gateway's rotation would wait for another file's hosts.
SOAK = $(ROOT) env NODEMESH_TEST_SEED=$(SEED) NODEMESH_TEST_FAULTS=$(FAULTS) \
	$(BIN)/python -B -m pytest -p no:cacheprovider --quiet --tb=short --show-capture=no

.PHONY: fuzz bytecode programs namespaces prepared test-unit test-ci native-bundle test-long test-extended release bundle chaos test-quorum soak bench bench-large plot help setup setup-dev demo test test-real lint test-kernel kind test-kind generate pins samples

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-14s %s\n", $$1, $$2}' Makefile

$(BIN)/pip:
	@scripts/make-venv "$(PYTHON)" .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "==> Installing the Python packages"
	@$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[lab]'
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "==> Installing the Python packages and the test tools"
	@$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[lab,dev]'
	@touch .venv/installed $@

# Neither the tests nor the lab's operator store what they compile, and both start many times.
bytecode: .venv/installed-dev
	@$(BIN)/python -m compileall -qq -j0 .venv/lib operator || true

setup: .venv/installed ## Make .venv and install every program that the lab needs
	@$(BIN)/nodemesh lab install

setup-dev: bytecode programs

programs: .venv/installed-dev
	@$(BIN)/python -m tests.support.install

demo: setup ## Start a three-host lab, show it working, and leave it running
	@PATH="$(BIN):$$PATH" scripts/demo

bundle: .venv/installed ## Build the agent's bundles in build/bundles; ARCH=native builds one
	@$(BIN)/python -m nodemesh.release $(ARCH)

release: export PATH := $(PATH):$(CURDIR)/.venv/share/nodemesh/tools/bin
release: ## Build the chart, the bundles and the image IMAGE; PUSH=1 publishes them
	@scripts/release check chart
	@$(MAKE) --no-print-directory bundle
	@scripts/release image publish

lint: bytecode ## Check format, lint, types and layers, and build the manual
	$(BIN)/ruff format --check --quiet .
	$(BIN)/ruff check --quiet .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build

native-bundle: .venv/installed-dev
	@$(BIN)/python -m nodemesh.release native

namespaces:
	@$(ROOT) unshare --net --mount --pid --fork --mount-proc true || { \
		echo "These tests need root and Linux namespaces, which this machine does not give." \
			"Run \`make test-unit\`, which needs neither." >&2; exit 1; }

# Downloads wait for the network, so they run beside the rest.
prepared: namespaces
	@$(MAKE) --no-print-directory --jobs=3 programs native-bundle bytecode $(CHECKS)

test test-ci: CHECKS := lint

test-unit: bytecode ## Run the tests that need no root and no cluster
	$(BIN)/python -m pytest --numprocesses=4 --quiet -m "not extended" tests/unit

test: prepared ## Lint, run the tests that need no lab, and try each feature on real hosts
	$(PYTEST) $(SIDE_BY_SIDE) -m smoke tests/unit tests/programs tests/e2e

test-long: prepared ## Run the other tests on a real API server and on real hosts
	$(PYTEST) $(SIDE_BY_SIDE) -m "not smoke and not extended" tests/integration tests/e2e

test-real: prepared ## Run the image under a kubelet, with servers that boot systemd
	$(PYTEST) $(SIDE_BY_SIDE) -m "not extended" tests/real

test-ci: prepared ## Do test, test-long and test-real in one run, which keeps every lab busy
	$(PYTEST) $(SIDE_BY_SIDE) -m "not extended" $(SUITES)

test-extended: prepared ## Run what is too slow for CI, and the property tests with more examples
	$(PYTEST) $(SIDE_BY_SIDE) -m "extended or hypothesis" --hypothesis-profile=thorough $(SUITES)

test-real test-extended: JOBS = 3

test-kernel: setup-dev ## Run the tunnel and firewall tests on kernel WireGuard, in QEMU
	$(ROOT) $(BIN)/python -B -m tests.kernel.vm

chaos: setup-dev ## Run 200 seeded faults on 8 hosts; SEED=N repeats a run
	$(ROOT) env NODEMESH_TEST_SEED=$(SEED) NODEMESH_TEST_FAULTS=200 NODEMESH_TEST_HOSTS=8 \
		$(BIN)/python -B -m pytest -p no:cacheprovider -s tests/e2e/test_chaos.py

test-quorum: setup-dev ## Run 60 seeded faults on a quorum, under a writing client
	$(ROOT) env NODEMESH_TEST_SEED=$(SEED) NODEMESH_TEST_FAULTS=60 \
		$(BIN)/python -B -m pytest -p no:cacheprovider -s --timeout=3600 tests/e2e/quorum/test_faults.py

soak: setup-dev ## Run FAULTS (500) seeded faults on a fleet that is in use; SEED=N repeats a run
	$(SOAK) tests/soak/test_planted_bugs.py
	$(SOAK) tests/soak/test_soak.py

.venv/installed-fuzz: .venv/installed-dev
	@$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[lab,dev,fuzz]'
	@touch $@

fuzz: .venv/installed-fuzz ## Run atheris on each parser for DURATION seconds (60)
	$(BIN)/python -m tests.fuzz --seconds=$(or $(DURATION),60)

.venv/installed-bench: .venv/installed-dev
	@$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[lab,dev,bench]'
	@touch $@

bench: setup-dev native-bundle .venv/installed-bench ## Run the benchmarks, with nothing beside them
	@missed=0; for file in tests/benchmarks/test_*.py; do \
		$(BENCH) $$file || missed=1; done; exit $$missed

bench-large: setup-dev .venv/installed-bench ## Run up to 10,000 simulated agents, and 100 real hosts
	@missed=0; for file in tests/benchmarks/large/test_*.py; do \
		$(BENCH) $$file || missed=1; done; exit $$missed

plot: .venv/installed-bench ## Draw build/performance.png from build/bench.json
	$(BIN)/python -m tests.benchmarks.plot

kind: ## Build the image and run it in a kind cluster (needs Docker, kind and kubectl)
	@scripts/kind-up

test-kind: setup-dev kind ## Run the API-level tests against that cluster
	NODEMESH_TEST_KUBECONFIG=build/kind.kubeconfig NODEMESH_TEST_GATEWAY=https://127.0.0.1:8443 \
		$(BIN)/python -m pytest --quiet tests/integration

samples: setup-dev ## Have the released commit RELEASE store a sample of each format
	$(ROOT) $(BIN)/python -B -m tests.support.samples $(RELEASE)

generate: .venv/installed ## Regenerate the CRDs and the API reference from the models
	$(BIN)/nodemesh crds > crds/nodemesh.yaml
	$(BIN)/python scripts/api_reference.py > docs/reference.md

pins: ## Write the versions in .venv to constraints.txt
	$(BIN)/pip freeze --exclude-editable > constraints.txt
