# Each target makes .venv if it is absent. To use an environment that has everything: make test PYTHON=python3
PYTHON ?= .venv/bin/python
ENVIRONMENT := $(if $(filter .venv/%,$(PYTHON)),.venv/ready)
export PYTHONPATH := src$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: demo test test-oldest test-emulated test-hard test-sanitizer benchmarks

demo: $(ENVIRONMENT)
	$(PYTHON) examples/ngram.py

test: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -m pytest -q -n auto
	$(PYTHON) -m pytest -q -n auto --emulate -m smoke
	$(if $(ENVIRONMENT),$(MAKE) test-oldest)

# The manual's NumPy code, on the oldest versions that pyproject.toml admits.
test-oldest: .venv-oldest/ready
	.venv-oldest/bin/python -m tests.manual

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

.venv-oldest/ready: tests/oldest.txt
	python3 -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --no-compile --requirement tests/oldest.txt
	touch $@
