"""The agent's process: python -m milkweed.agent SESSION SHIMS_FD WRAPPERS_FD [LOG_FD]"""

import sys

from milkweed.base.start_up import import_quickly

if __name__ == "__main__":
    import_quickly()
    from milkweed.agent.process import main

    main(sys.argv[1:])
