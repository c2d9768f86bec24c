# The real launchers, on nodes made of namespaces. Needs root, for Slurm, and skips nothing.
# docs/contributing.md lists what to install. To pick some: make test-launchers LAUNCHERS='mpi or ray'
LAUNCHERS ?=
CONDA_PREFIXES = $${XDG_CACHE_HOME:-$$HOME/.cache}/milkweed

.PHONY: test-launchers launcher-programs
test-launchers: libraries $(if $(LAUNCHERS),,launcher-programs)
	CI=true $(PYTHON) -m pytest tests/launchers --durations=5 -k '$(LAUNCHERS)'

# Those that Debian lacks, from conda-forge.
launcher-programs:
	scripts/install-server apptainer apptainer $(CONDA_PREFIXES)-apptainer
	scripts/install-server hydra_bstrap_proxy impi_rt $(CONDA_PREFIXES)-impi_rt
