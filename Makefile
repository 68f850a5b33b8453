PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test test-fast test-cluster test-guides test-gpu gpu lint check-manifests benchmark

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@echo "Installing into .venv. The first time takes several minutes, with no output."
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -q raytune_vlm
	touch $@

demo: $(READY)
	$(BIN)/raytune-vlm demo

test: $(READY)
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -m 'not (gpu or cluster or guides)' -n 2 --dist loadgroup

test-fast: $(READY)
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -m 'not (gpu or ray or slow)' -n 2

test-cluster: $(READY)
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -m cluster

test-guides: $(READY)
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -m guides

test-gpu: $(READY)
	$(BIN)/pytest -m gpu

# With the PyTorch, transformers and PEFT that the machine already has.
gpu:
	$(PYTHON) -m benchmarks.gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.tools/kube:
	micromamba create -y -q -p $(CURDIR)/$@ -c conda-forge kubernetes-server kubernetes-client etcd

check-manifests: $(READY) .tools/kube
	KUBE_TOOLS=$(CURDIR)/.tools/kube/bin $(BIN)/pytest tests/jobs/verbs/test_manifests.py

benchmark: $(READY)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[benchmark]'
	$(BIN)/python -m benchmarks.against_trl
