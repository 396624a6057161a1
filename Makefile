PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := install --quiet --disable-pip-version-check
SECONDS_OF_SOAK ?= 600

.PHONY: run test lint demo soak bench test-client test-loaders test-deploy

run: $(VENV)/installed  ## Start the daemon. Pass flags in ARGS.
	$(BIN)/rangefetch serve $(ARGS)

# Many tests wait on timers, so more workers than cores pay. A file stays with one worker, which starts its daemons once.
test: $(VENV)/installed-dev  ## Everything but the real loaders and schedulers.
	$(BIN)/pytest tests --ignore tests/loaders --ignore tests/deploy -p tests.support.forked_workers -n 10 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

soak: $(VENV)/installed-dev
	$(BIN)/python -m tests.soak --seconds $(SECONDS_OF_SOAK)

bench: $(VENV)/installed-dev  ## Needs nginx, wrk, curl, rclone, s3fs, fuse3, s5cmd and MinIO.
	$(BIN)/python -m benchmarks $(ARGS)

test-client: $(VENV)/installed-dev .venv-client/installed  ## On PYTHON, which may be 3.10, against this VENV's daemon.
	RANGEFETCH_TEST_DAEMON_PYTHON=$(abspath $(BIN)/python) .venv-client/bin/pytest tests/client tests/datasets -n 3 $(ARGS)

test-loaders: .venv-loaders/installed .venv-levanter/installed  ## Installs about 4 GB.
	.venv-loaders/bin/pytest tests/loaders -n 2 $(ARGS)

test-deploy: $(VENV)/installed-dev .venv-loaders/installed  ## Needs root on Debian. Installs about 4 GB more.
	tests/deploy/run $(BIN)/pytest tests/deploy $(ARGS)

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip $(PIP) -c constraints.txt -e .
	$(BIN)/python -m compileall -q rangefetch
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip $(PIP) -c constraints.txt -e '.[dev]'
	touch $@

.venv-client/installed: pyproject.toml
	$(PYTHON) -m venv .venv-client
	.venv-client/bin/pip $(PIP) --no-deps -e .
	.venv-client/bin/pip $(PIP) braceexpand fsspec numpy xxhash hypothesis pytest pytest-timeout pytest-xdist
	touch $@

# OLMo, litdata, Megatron and MosaicML streaming pin versions that exclude each other, so they go in without their pins.
# obstore changes how litdata downloads, so it lies aside, where one test puts it on the path.
.venv-loaders/installed: pyproject.toml tests/loaders/requirements.txt
	$(PYTHON) -m venv .venv-loaders
	.venv-loaders/bin/pip $(PIP) torch==2.13.0
	.venv-loaders/bin/pip $(PIP) -r tests/loaders/requirements.txt -e .
	.venv-loaders/bin/pip $(PIP) --no-deps ai2-olmo==0.6.0 litdata==0.2.76 megatron-core==0.16.1 mosaicml-streaming==0.13.0
	.venv-loaders/bin/pip $(PIP) --no-deps --upgrade --target .venv-loaders/obstore-site obstore==0.12.1
	touch $@

.venv-levanter/installed:
	$(PYTHON) -m venv .venv-levanter
	.venv-levanter/bin/pip $(PIP) marin-levanter==0.2.20.dev202606180959 GitPython
	touch $@
