# `make TARGET PYTHON=python` uses an environment of your own, and installs nothing.
ifndef PYTHON
PYTHON := .venv/bin/python
INSTALLED := .venv/.installed
endif
PRETRAIN := $(PYTHON) -m pretrain
# A file stays with one worker, because its tests share launches.
PYTEST := $(PYTHON) -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --durations=15

.PHONY: demo test test-slow lint install gpu-check

demo: $(INSTALLED)
	$(PRETRAIN) demo

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

lint: $(INSTALLED)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(dir $(shell command -v $(PYTHON)))lint-imports

install: $(INSTALLED)

# torch goes first and alone, so that no other package's range chooses its build.
.venv/.installed: requirements.txt pyproject.toml
	python3 -m venv .venv
	.venv/bin/pip install --quiet $$(grep '^torch==' requirements.txt)
	.venv/bin/pip install --quiet -r requirements.txt
	.venv/bin/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

ONE_GPU := --ranks 1 --steps 3 --set parallel.tensor=1 --set train.global_batch_size=16 \
	--set train.micro_batch_size=4 --out runs/gpu-check

gpu-check: $(INSTALLED)
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('gpu-check needs a GPU that torch can use.')"
	PRETRAIN_TEST_GPU=1 $(PYTHON) -m pytest tests/gpu
	$(PRETRAIN) bench train --config ma_2048_20B $(ONE_GPU) --warmup 1 --lines ma,standard,llama_eager
	$(PRETRAIN) bench overlap --config ma_2048_20B $(ONE_GPU)
	$(PRETRAIN) bench inference --config ma_2048_20B --batches 8 --contexts 2048 --out runs/gpu-check
