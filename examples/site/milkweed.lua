-- An Lmod module, for a virtual environment in PREFIX and this file as PREFIX/modules/milkweed.lua.
local prefix = myFileName():match("^(.*)/modules/")

whatis("A peer-to-peer cache for training jobs: srun milkweed run -- python train.py")
-- Not the environment's bin, whose Python would hide the user's.
prepend_path("PATH", pathJoin(prefix, "command"))
