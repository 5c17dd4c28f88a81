# Each target makes .venv if it is absent. To use an environment that has everything: make test PYTHON=python3
PYTHON ?= .venv/bin/python
ENVIRONMENT := $(if $(filter .venv/%,$(PYTHON)),.venv/ready)
export PYTHONPATH := src$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo test test-emulated test-hard test-sanitizer benchmarks

demo: $(ENVIRONMENT)
	$(PYTHON) examples/ngram.py

test: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -m pytest -q -n auto

test-emulated: $(ENVIRONMENT)
	$(PYTHON) -m pytest -q -n auto --emulate -k emulated

test-hard: $(ENVIRONMENT)
	$(PYTHON) -m pytest -q -rs -m hard --backends=cuda tests/hard

test-sanitizer: $(ENVIRONMENT)
	$(PYTHON) -m pytest -q -rs -n auto --maxprocesses=9 -m sanitizer tests/hard

benchmarks: $(ENVIRONMENT)
	$(PYTHON) -m benchmarks

.venv/ready: pyproject.toml constraints.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
