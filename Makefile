PYTHON ?= python3
BIN := .venv/bin
# One process more than the two cores that we test on: many tests wait for pods and timers.
JOBS ?= 3
PYTEST = $(BIN)/pytest --numprocesses $(JOBS) --dist loadgroup --no-loadscope-reorder

# Most of what pip would compile is never imported, so Python compiles on first use, and keeps that.
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable
export PYTHONDONTWRITEBYTECODE =

.PHONY: demo test pytest test-unit test-slow test-images test-kyverno faults faults-sharding faults-hibernation faults-snapshots soak bench lint format generate constraints dist setup clean

demo: .venv/.base  ## A sandbox's life on a local cluster, or on that of CONTEXT=kind-kind
	@$(BIN)/sandboxctl demo $(if $(CONTEXT),--context='$(CONTEXT)') $(ARGS)

# Memory for time: the cluster's programs collect their garbage less often.
pytest test-slow faults faults-sharding faults-hibernation faults-snapshots: export GOGC ?= 300

test: lint pytest  ## Linters, then unit, integration and end-to-end tests

pytest: .venv/.dev
	$(PYTEST) $(ARGS)

test-unit: .venv/.dev  ## The tests that need no cluster and no other process
	$(BIN)/pytest --quiet --numprocesses 2 tests/unit $(ARGS)

# Some of these time a failover or a benchmark, and need a core for that.
test-slow: JOBS = 2
test-slow: .venv/.dev  ## The few tests that do not fit in `make test`
	$(PYTEST) -m slow $(ARGS)

test-images: .venv/.dev  ## Build the Dockerfile with Docker, and run both images on the real node
	$(BIN)/pytest -m images --timeout 1200 tests/e2e/test_images.py $(ARGS)

KYVERNO ?= $(BIN)/kyverno
test-kyverno: .venv/.dev $(KYVERNO)  ## Compare Kyverno's verdicts with the API server's
	KYVERNO=$(KYVERNO) $(BIN)/pytest -m kyverno tests/integration/config/test_kyverno.py $(ARGS)

# From its own folder, since `go install` refuses a module that has replace directives.
$(BIN)/kyverno: | $(BIN)/pip
	go mod download github.com/kyverno/kyverno@v1.15.2
	go build -C "$$(go env GOMODCACHE)/github.com/kyverno/kyverno@v1.15.2" -o "$(abspath $@)" ./cmd/cli/kubectl-kyverno

faults: .venv/.dev  ## Every fault schedule, or ARGS=<seed>
	$(BIN)/python -m tests.faults.suite $(or $(ARGS),--at-least 500)

faults-sharding: .venv/.dev  ## The same with two sharded replicas, whose shards move at each kill
	$(BIN)/python -m tests.faults.sharding $(or $(ARGS),--at-least 500)

faults-hibernation: .venv/.dev  ## Kill the controller, the archiver and the storage at each step
	$(BIN)/python -m tests.faults.hibernation $(ARGS)

faults-snapshots: .venv/.dev  ## Kill the controller, the router and sandboxd at each step of a copy
	$(BIN)/python -m tests.faults.snapshots $(ARGS)

soak: .venv/.dev  ## 20 minutes of churn
	$(BIN)/python -m tests.faults.soak $(ARGS)

bench: .venv/.dev  ## The figures of docs/performance.md
	$(BIN)/python -m hack.bench $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

generate: .venv/.dev  ## config/ and the reference pages of docs/
	$(BIN)/python -m hack.generate

constraints: .venv/.dev  ## Pin what is installed now
	$(BIN)/pip freeze --exclude-editable > constraints.txt

# It edits the tree, so that every default names the published images.
dist: .venv/.dev  ## The wheel, the chart and the manifests of a release: REGISTRY=example.com/team TAG=v0.1.0
	@test -n "$(REGISTRY)" || { echo "Name the images' registry in REGISTRY" >&2; exit 1; }
	@test "$(TAG)" = "v$$($(BIN)/python -c 'from api.version import VERSION; print(VERSION)')" \
		|| { echo "TAG must be v and the version in api/version.py" >&2; exit 1; }
	sed -i 's|^REGISTRY = "[^"]*"|REGISTRY = "$(REGISTRY)"|' api/sandboxes/images.py
	$(BIN)/python -m hack.generate
	$(BIN)/python -m build
	helm package --destination dist config/helm/agent-sandbox-py
	$(BIN)/sandboxctl manifests > dist/install.yaml

setup: .venv/.dev

clean:
	rm -rf .venv .import_linter_cache .mypy_cache .pytest_cache .ruff_cache dist

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "Python 3.11 or later is needed: make PYTHON=/path/to/python" >&2; exit 1; }
	@# Debian and Ubuntu package ensurepip apart. A pip that is there can take its place.
	@if $(PYTHON) -c 'import ensurepip' 2>/dev/null; then $(PYTHON) -m venv .venv; \
	elif $(PYTHON) -m pip --version >/dev/null 2>&1; then $(PYTHON) -m venv --without-pip .venv \
		&& $(PYTHON) -m pip --python $(BIN)/python install --quiet pip; \
	else echo "$(PYTHON) has neither ensurepip nor pip: sudo apt install python3-venv" >&2; exit 1; fi

.venv/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.base
