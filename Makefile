PYTHON ?= python3
BIN := .venv/bin
# With UV set to its path, uv installs the same packages in a fraction of the time.
install = $(if $(UV),$(UV) pip install --python $(1),$(1)/bin/pip install --no-compile) --quiet
ENGINES := .venv-vllm/.installed .venv-vllm-0.26/.installed .venv-sglang/.installed

.PHONY: demo test lint test-cluster test-experiments test-vllm

demo: .venv/.installed
	$(BIN)/stallscope demo

# The real engine has the machine to itself.
test: .venv/.installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not llama and not vllm and not cluster'
	$(BIN)/pytest -m 'llama and not experiments'

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-cluster: .venv/.installed
	$(BIN)/pytest -m cluster

test-experiments: .venv/.installed
	$(BIN)/pytest -m experiments

test-vllm: .venv/.installed $(ENGINES)
	$(BIN)/pytest -m vllm

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(call install,.venv) --editable '.[deep,lab,ray,tokenizer,dev]'
	touch $@

# Without --no-deps, an engine pulls in the CUDA stack. pip writes into the folder it builds from.
.SECONDEXPANSION:
.venv-%/.installed: $$(shell find tests/cpu_engines/$$* -type f -not -name '*.pyc')
	$(PYTHON) -m venv --clear $(@D)
	cp -R tests/cpu_engines/$*/plugin $(@D)/
	$(call install,$(@D)) --no-deps -r tests/cpu_engines/$*/requirements.txt $(@D)/plugin
	touch $@
