PYTHON ?= python3
BIN := .venv/bin
INSTALL = $(BIN)/pip install
ENGINES := .venv-vllm/.installed .venv-vllm-0.26/.installed .venv-sglang/.installed
# uv shares the files that the engines' environments have in common, and takes seconds for each.
UV := UV_FIND_LINKS="$(or $(UV_FIND_LINKS),$(PIP_FIND_LINKS))" $(BIN)/uv --quiet
SEED ?= 1
NOT_RUN := .venv/not-run.txt
PYTEST = $(BIN)/pytest --not-run=$(NOT_RUN) $(TEST_FLAGS)

.PHONY: defaults demo docs test lint test-cluster test-history test-vllm

demo: .venv/.installed
	$(BIN)/stallscope demo

# A real engine has the machine to itself. What the machine lacks is listed last, for both runs.
test: .venv/.installed $(ENGINES)
	@: >$(NOT_RUN)
	$(PYTEST) --numprocesses 2 --dist loadgroup -m 'not (llama or engines or vllm or cluster)'
	$(PYTEST) -m 'llama or engines'
	@cat $(NOT_RUN)
	@echo 'Not run: the slow tests of `make test-vllm`, `make test-cluster` and `make test-history`'

docs: .venv/.installed
	$(BIN)/python tests/causes_page.py > docs/causes.md
	$(BIN)/stallscope schema > docs/schema.json

defaults: .venv/.installed $(ENGINES)
	$(BIN)/python tests/engine_defaults.py

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-cluster: .venv/.installed
	$(BIN)/pytest -m cluster

# Half an hour, as root. It needs prometheus, prometheus-node-exporter and cadvisor on the PATH.
test-history: .venv/.installed $(ENGINES)
	$(BIN)/python -c 'from stallscope.lab.downloads import *; fetch_gguf(); fetch_llama_server(); fetch_model_files()'
	out=$$(mktemp -d)/lab; HF_HUB_OFFLINE=1 unshare --net sh -c "ip link set lo up && \
		$(BIN)/python tests/incident_lab.py $$out $(SEED) && $(BIN)/python tests/incident_scores.py $$out"

test-vllm: .venv/.installed $(ENGINES)
	$(BIN)/pytest -m vllm

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --quiet --editable '.[deep,lab,ray,tokenizer,dev]'
	touch $@

# An engine's own list would pull in the CUDA stack. PyTorch does so too, unless its CPU build is
# found. The plugin is copied since a build writes into its folder.
.SECONDEXPANSION:
.venv-%/.installed: $$(shell find tests/cpu_engines/$$* -type f -not -name '*.pyc') | .venv/.installed
	$(PYTHON) -m venv --clear --without-pip $(@D)
	cp -R tests/cpu_engines/$*/plugin $(@D)/
	$(UV) pip install --python $(@D) $$(grep ^torch== tests/cpu_engines/$*/requirements.txt)
	$(UV) pip install --python $(@D) --no-deps -r tests/cpu_engines/$*/requirements.txt $(@D)/plugin
	touch $@
