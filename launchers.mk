# The real launchers, on nodes made of namespaces. Needs root, for Slurm, and skips nothing.
# docs/launchers.md lists what to install. To pick some: make test-launchers LAUNCHERS='mpi or ray'
LAUNCHERS ?=

.PHONY: test-launchers
test-launchers: libraries
	CI=true $(PYTHON) -m pytest tests/launchers --durations=5 -k '$(LAUNCHERS)'
