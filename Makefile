# Needs Python 3.11 or later and nothing else: each target installs what it uses.
PYTHON ?= $(firstword $(foreach name,python3 python3.13 python3.12 python3.11,$(shell \
	$(name) -c 'import sys; sys.version_info >= (3, 11) and print("$(name)")' 2>/dev/null)))
UV_VERSION := 0.14.0

# With a GPU, `make run` uses vLLM. That has an environment of its own, since the tests install
# vLLM without its CUDA packages.
GPU ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),yes,no)
RUN_VENV := $(if $(filter yes,$(GPU)),.venv-vllm,.venv)

# Installs into the target's environment. Unlike pip, uv neither reads PIP_FIND_LINKS nor compiles
# by itself, and each of Ray's processes would compile the same modules again at the first start.
INSTALL = $(@D)/bin/uv pip install --python $(@D)/bin/python --compile-bytecode \
	$(PIP_FIND_LINKS:%=--find-links %)
PINS := .ci/pins.txt
PACKAGES := protos router workers benchmarks cluster

.PHONY: run test lint protos overhead warm-cold upkeep race faults clean
.PRECIOUS: %/bin/uv

run: $(RUN_VENV)/.run
	$(RUN_VENV)/bin/warmroute up $(ARGS)

test: .venv/.test
	.venv/bin/pytest $(ARGS)

lint: .venv/.test .venv/typed/warmroute
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	MYPYPATH=.venv/typed .venv/bin/mypy $(PACKAGES:%=-p warmroute.%)

protos: .venv/.test .venv/typed/warmroute
	cd .venv/typed && ../bin/python -m grpc_tools.protoc -I. \
		--python_out=. --pyi_out=. --grpc_python_out=. warmroute/protos/*.proto

overhead: .venv/.test .venv-peers/.peers
	.venv/bin/python -m warmroute.benchmarks.overhead $(ARGS)

warm-cold: .venv/.run
	.venv/bin/python -m warmroute.benchmarks.warm_cold $(ARGS)

upkeep: .venv/.test
	.venv/bin/python -m tests.support.upkeep_scenarios $(ARGS)

race: .venv/.test .venv-peers/.peers
	.venv/bin/python -m tests.benchmarks.race $(ARGS)

faults: .venv/.test
	.venv/bin/python -m warmroute.benchmarks.faults $(ARGS)

clean:
	rm -rf .venv .venv-vllm .venv-peers build dist *.egg-info

%/bin/uv:
	@test -n "$(PYTHON)" || { echo "warmroute needs Python 3.11 or later" >&2; exit 1; }
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet uv==$(UV_VERSION)

.venv/.run: pyproject.toml $(PINS) | .venv/bin/uv
	$(INSTALL) --constraints $(PINS) --editable '.[torch]'
	@touch $@

.venv-vllm/.run: pyproject.toml | .venv-vllm/bin/uv
	$(INSTALL) --editable '.[vllm,torch]'
	@touch $@

# The tests read only the chat templates of trl, and never import it.
.venv/.test: pyproject.toml $(wildcard .ci/*.txt) | .venv/bin/uv
	$(INSTALL) --constraints $(PINS) --excludes .ci/vllm-excludes.txt \
		--overrides .ci/vllm-overrides.txt --group dev --editable '.[vllm,torch]'
	$(INSTALL) --constraints $(PINS) --no-deps trl --editable tests/support/weightless
	@touch $@

.venv-peers/.peers: | .venv-peers/bin/uv
	$(INSTALL) smg==1.13.0 vllm-router==0.1.17
	@touch $@

# mypy and protoc need the folders laid out as they are imported.
.venv/typed/warmroute: | .venv/bin/uv
	mkdir -p $@
	ln -sf $(PACKAGES:%=../../../%) $@
