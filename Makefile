# Each target does its own set-up. docs/contributing.md says what is installed, and where.
.NOTPARALLEL:
.PHONY: help build demo images push generate lint format fuzz soak gpu-bundle bench bench-traffic bench-operator bench-restart bench-plugin
.PHONY: build-tests build-fuzzers soak-in-place soak-recreate soak-watching soak-checkpoints soak-scheduling
.PHONY: test test-quick build-sanitizers test-sanitizers test-operator-races
.PHONY: test-python test-tools test-training test-cluster test-releases test-kueue test-gpu

PYTEST := scripts/dev pytest
# These suites test what the operator decides and renders, and not how its threads work together. So only
# test-releases repeats them under ThreadSanitizer.
SEQUENTIAL_OPERATOR_TESTS := api render controller/test_defaults_and_limits.py controller/test_health_and_templates.py \
	controller/test_operator_kueue.py controller/test_operator_neighbours.py

# These suites mostly wait, so `make test` runs them beside the cluster's.
TOOL_TESTS := tests/operator tests/cli tests/charts tests/docs

# The records of these targets' many runs would push out the developer's own.
ifneq ($(filter bench% soak% test%,$(MAKECMDGOALS)),)
export XDG_STATE_HOME := $(CURDIR)/build/state
endif

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-16s %s\n", $$1, $$2 }' Makefile

build: ## Build the programs, the client library and the Python package into build/release/dist
	scripts/build release programs

# Under PYTHONDONTWRITEBYTECODE each of the tests' many ranks would compile the Python package for itself.
build-tests:
	scripts/build release
	scripts/dev python -m compileall -q build/release/dist/python

demo: ## Show a hang with its culprit, top, and a restart, on a private cluster where this host can run one
	@scripts/demo

images: ## Build the three images as archives in build/images
	scripts/images

push: ## Publish them: make images push REGISTRY=HOST/PATH [TAG=dev] [IMAGES="operator sidecar"]
	scripts/images push "$(REGISTRY)" "$(or $(TAG),dev)" $(IMAGES)

generate: ## Rewrite the generated files
	scripts/generate

lint: build-tests ## Run every linter
	scripts/lint

format: ## Rewrite the sources in the project's style
	scripts/lint --fix

test: ## Build, lint and test, with a log in build/test.log. It leaves out test-releases, test-gpu and soak
	@scripts/test

test-quick: build-tests ## Build, and run the C++ tests: the edit-and-test loop
	scripts/dev ctest --test-dir build/release --output-on-failure --no-tests=error --parallel 2

build-sanitizers:
	scripts/build asan sidecar_tests sidecar_monitor_tests sidecar_telemetry_tests
	scripts/build tsan sidecar_tests operator_tests gradkeel-operator sidecar_monitor_tests sidecar_telemetry_tests

test-sanitizers: build-sanitizers ## Run the sidecar's C++ tests under AddressSanitizer with UBSan, and those and the operator's under ThreadSanitizer
	scripts/dev ctest --test-dir build/asan --output-on-failure --no-tests=error -R sidecar --parallel 2
	scripts/dev ctest --test-dir build/tsan --output-on-failure --no-tests=error -R 'sidecar|operator' --parallel 2

test-operator-races: build-sanitizers ## Test the operator under ThreadSanitizer, against a real API server
	$(PYTEST) tests/operator --thread-sanitizer -m 'not slow' $(addprefix --ignore=tests/operator/,$(SEQUENTIAL_OPERATOR_TESTS))

test-python: test-tools test-training ## Run the tests that use real processes and PyTorch, in the two parts below

test-tools: build-tests ## Test the operator, the gradkeel command, the chart and the manual
	$(PYTEST) $(TOOL_TESTS) -m 'not slow'

test-training: build-tests ## Test the launcher, the sidecar, the Python package and the scripts
	$(PYTEST) tests $(addprefix --ignore=,tests/cluster tests/releases $(TOOL_TESTS)) -m 'not slow'

test-cluster: build-tests ## Run the tests that need a cluster. With CI=true, a skipped one is a failure
	$(PYTEST) tests/cluster -m 'not slow'

build-fuzzers:
	scripts/build asan fuzzers

fuzz: ## Run each libFuzzer target for $DURATION (10) seconds
	scripts/fuzz $(or $(DURATION),10)

soak: soak-in-place soak-recreate soak-checkpoints soak-watching soak-scheduling ## Run the five soak tests below, from $SEED (1)

soak-in-place: build ## Inject $FAULTS (1000) random faults into jobs that restart in place
	PYTHONPATH=tests scripts/dev python tests/soak/in_place_soak.py --faults $(or $(FAULTS),1000) --seed $(or $(SEED),1)

soak-recreate: build ## Inject $FAULTS (200) random faults into jobs that restart with new sidecars
	PYTHONPATH=tests scripts/dev python tests/soak/soak.py --faults $(or $(FAULTS),200) --seed $(or $(SEED),1)

soak-checkpoints: build ## Kill the ranks of jobs that save every step, $KILLS (300) times at random instants
	PYTHONPATH=tests scripts/dev python tests/soak/checkpoint_soak.py --kills $(or $(KILLS),300) --seed $(or $(SEED),1)

soak-watching: ## Watch $PROGRAMS (1000) random correct programs
	scripts/build release programs gpu_sim
	PYTHONPATH=tests:tests/gpu-sim scripts/dev python tests/soak/false_alarms.py --programs $(or $(PROGRAMS),1000) --seed $(or $(SEED),1)

soak-scheduling: build ## Queue $JOBS (200) random GPU jobs under each allocation, or $ALLOCATION. RELEASED=1 runs the last release
	PYTHONPATH=tests scripts/dev python tests/soak/scheduling_soak.py --jobs $(or $(JOBS),200) --seed $(or $(SEED),1) \
		$(addprefix --allocation ,$(ALLOCATION)) $(if $(RELEASED),--last-release)

test-releases: build-tests build-sanitizers ## Run the tests marked slow, and test other PyTorch releases, Slurm, a first build and an upgrade. It downloads about 4 GB
	$(PYTEST) tests/cluster -m slow
	$(PYTEST) tests --ignore=tests/cluster --ignore=tests/releases -m slow
	$(PYTEST) tests/operator --thread-sanitizer
	$(PYTEST) tests/releases

test-kueue: build ## Test beside the real Kueue, built from the checkout in $KUEUE_SOURCE
	$(if $(KUEUE_SOURCE),,$(error set KUEUE_SOURCE to a checkout of kubernetes-sigs/kueue))
	$(PYTEST) tests/operator/controller/test_operator_kueue.py

test-gpu: ## Run the tests that need a real GPU, with $PYTHON's PyTorch
	scripts/test-gpu

gpu-bundle: ## Pack those tests, to run them on another machine
	scripts/test-gpu bundle

bench: build ## Measure gradkeel beside its peers
	scripts/setup cluster # for ip and tc
	extras=$$(scripts/setup extra bench) && scripts/dev python tests/benchmarks/compare.py "$$extras" build/bench $(PARTS)
	$(if $(PARTS),,scripts/dev gradkeel run --cpu-ranks 3 -- python tests/benchmarks/optimizer_memory.py)

bench-plugin: ## Measure what the NCCL plugin costs for a collective
	scripts/build release plugin_cost
	build/release/tests/plugin_cost build/release/dist/lib/libnccl-profiler-gradkeel.so build/release/tests/libempty_plugin.so

bench-traffic: build ## Count the bytes, messages and connections of 2, 8 and 64 sidecars
	scripts/setup cluster
	scripts/dev python tests/benchmarks/traffic.py

bench-operator: build ## Measure the operator with 10,000 pods, and with 1,000 jobs waiting for GPUs (alone: PART=queue)
	scripts/dev python tests/benchmarks/operator_scale.py $(addprefix --only ,$(PART))

bench-restart: build ## Time $ROUNDS (5) restarts beside torchrun's and Recreate's. PARTS=local or PARTS=cluster runs one part
	scripts/dev python tests/benchmarks/restart_time.py --rounds $(or $(ROUNDS),5) $(PARTS)
