# make demo [IMAGE=photo.jpg] [PROMPT='What is this?']   ask a real model about a picture
# make test [ARGS='-k lora']                             run the tests
# make lint                                              run ruff, mypy and import-linter
# make bench [ARGS='--workloads W1 --repeats 5']         measure speed beside other engines
# make install                                           make .venv; the others do this when it is needed

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PLUGIN_PROJECTS := $(wildcard plugins/*/pyproject.toml)
NATIVE_SOURCES := $(wildcard core/omnizoo/kernels/cpu/csrc/*)

DEMO_MODEL := HuggingFaceTB/SmolVLM-256M-Instruct
RECEIPT := build/receipt.png

# These two are the user's text. `value` keeps make from expanding it, and the environment keeps it from the shell.
override IMAGE := $(value IMAGE)
override PROMPT := $(value PROMPT)
export DEMO_IMAGE := $(or $(IMAGE),$(RECEIPT))
export DEMO_PROMPT := $(or $(PROMPT),$(if $(IMAGE),Describe this image.,What is the total on this receipt?))
MAKEOVERRIDES :=

.PHONY: help install demo test lint bench
.DELETE_ON_ERROR:

help:
	@sed -n 's/^# make/make/p' Makefile

install: $(INSTALLED)

demo: $(INSTALLED) $(if $(IMAGE),,$(RECEIPT))
	@printf 'Image: %s\nPrompt: %s\n' "$$DEMO_IMAGE" "$$DEMO_PROMPT" >&2
	@$(BIN)/python -m omnizoo chat $(DEMO_MODEL) --image="$$DEMO_IMAGE" --prompt="$$DEMO_PROMPT" --temperature 0 \
		--mm-processor-kwargs.size.longest_edge 1024

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	@$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "omnizoo needs Python 3.11 or later. Name one: make PYTHON=python3.12 install")'
	@$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml setup.py constraints.txt $(PLUGIN_PROJECTS) $(NATIVE_SOURCES) | $(BIN)/pip
	@echo 'Installing into .venv and compiling the kernels. This takes a few minutes.' >&2
	@$(BIN)/python -m pip install --no-compile -c constraints.txt -e '.[dev]' $(addprefix -e ./,$(dir $(PLUGIN_PROJECTS))) >&2
	@# pip would write the bytecode on one core. Some packages ship files that do not compile, which does no harm.
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib >/dev/null 2>&1 || true
	@touch $@

$(RECEIPT): examples/draw_receipt.py | $(INSTALLED)
	@$(BIN)/python $< $@
