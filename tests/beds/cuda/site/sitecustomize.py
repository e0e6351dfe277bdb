"""On PYTHONPATH, this gives the emulated device to each of our programs that uses torch."""

import os
import sys

if any(word.startswith("meshwright.workloads.") for word in sys.orig_argv):
    from beds.cuda.device import install

    install(int(os.environ.get("LOCAL_RANK", 0)))
