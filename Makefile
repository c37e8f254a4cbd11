# make demo [IMAGE=photo.jpg] [PROMPT='What is this?']   ask a real model about a picture
# make test [ARGS='-k lora']                             run the tests
# make lint                                              run ruff, mypy and import-linter
# make bench [ARGS='--workloads W1 --repeats 5']         measure speed beside other engines
# make install                                           put everything in .venv; the demo installs only what running needs

PYTHON ?= python3
BIN := .venv/bin
# Each of these files records a step that is done.
BUILD_TOOLS := .venv/.build-tools
KERNELS := .venv/.kernels
RUNNABLE := .venv/.runnable
INSTALLED := .venv/.installed

PLUGINS := $(sort $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml)))
REQUIREMENTS := pyproject.toml constraints.txt $(PLUGINS:=/pyproject.toml)
PIP_INSTALL = $(BIN)/python -m pip install --no-compile -c constraints.txt $(PIP_ARGS)
# Python writes bytecode for the few modules that get imported. Where it is told not to, all of it is written beforehand.
# Some packages ship files that do not compile, which does no harm.
WRITE_BYTECODE = test -z "$$PYTHONDONTWRITEBYTECODE" || $(BIN)/python -m compileall -qq -j 0 .venv/lib >/dev/null 2>&1 || true
extras = $(shell sed -n '/^\[project.optional-dependencies]/,/^\[/s/^\([a-z0-9_-]*\) *=.*/\1/p' $1/pyproject.toml | paste -sd, -)
with_extras = '$1$(patsubst %,[%],$(call extras,$1))'

DEMO_MODEL := HuggingFaceTB/SmolVLM-256M-Instruct
RECEIPT := build/receipt.png

# These two are the user's text. `value` keeps make from expanding it, and the environment keeps it from the shell.
override IMAGE := $(value IMAGE)
override PROMPT := $(value PROMPT)
export DEMO_IMAGE := $(or $(IMAGE),$(RECEIPT))
export DEMO_PROMPT := $(or $(PROMPT),$(if $(IMAGE),Describe this image.,What is the total on this receipt?))
MAKEOVERRIDES :=

.PHONY: help install runnable demo test lint bench
.DELETE_ON_ERROR:

help:
	@sed -n 's/^# make/make/p' Makefile

# The kernels compile while pip downloads and unpacks.
install: $(BUILD_TOOLS)
	@$(MAKE) -s -j2 $(KERNELS) $(INSTALLED)

runnable: $(BUILD_TOOLS)
	@$(MAKE) -s -j2 $(KERNELS) $(RUNNABLE)

demo: runnable $(if $(IMAGE),,$(RECEIPT))
	@printf 'Image: %s\nPrompt: %s\n' "$$DEMO_IMAGE" "$$DEMO_PROMPT" >&2
	@$(BIN)/python -m omnizoo chat $(DEMO_MODEL) --image="$$DEMO_IMAGE" --prompt="$$DEMO_PROMPT" --temperature 0 \
		--mm-processor-kwargs.size.longest_edge 1024

test: install
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	@$(BIN)/python -m benchmarks $(ARGS)

$(BUILD_TOOLS):
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "omnizoo needs Python 3.11 or later. Name one: make PYTHON=python3.12 install")'
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(PIP_INSTALL) --quiet 'setuptools>=77' >&2
	@touch $@

$(KERNELS): setup.py $(wildcard core/omnizoo/kernels/cpu/csrc/*)
	@echo 'Compiling the kernels. This takes a few minutes.' >&2
	@$(BIN)/python setup.py --quiet build_ext --inplace --force --build-lib build/kernels --build-temp build/kernels >&2
	@touch $@

$(RUNNABLE): $(REQUIREMENTS)
	@OMNIZOO_SKIP_KERNELS=1 $(PIP_INSTALL) -e '.[serve]' $(addprefix -e ./,$(PLUGINS)) >&2
	@$(WRITE_BYTECODE)
	@touch $@

$(INSTALLED): $(REQUIREMENTS)
	@OMNIZOO_SKIP_KERNELS=1 $(PIP_INSTALL) -e '.[dev]' $(foreach plugin,$(PLUGINS),-e $(call with_extras,./$(plugin))) >&2
	@$(WRITE_BYTECODE)
	@touch $@ $(RUNNABLE)

$(RECEIPT): examples/draw_receipt.py | runnable
	@$(BIN)/python $< $@
