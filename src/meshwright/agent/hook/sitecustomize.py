"""Runs at the start of each Python process of a rank, and then runs the user's own sitecustomize.

The agent puts this folder on PYTHONPATH. Its files run in the job's interpreter, which may be
older than ours and need not have meshwright, so they import only the standard library.
"""

import sys


def _start() -> None:
    import os

    folder = os.path.dirname(__file__)  # noqa: PTH120 (pathlib is slow to import)
    try:
        import _meshwright_rank  # type: ignore[import-not-found]

        _meshwright_rank.install()
    except Exception:  # The job must run even where it cannot be watched.
        pass
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    # Without our folder, a script's `PYTHONPATH=$PYTHONPATH:more` would have left an empty entry,
    # which stands for the working directory. Many scripts depend on that.
    if os.environ.get("MESHWRIGHT_PYTHONPATH_WAS_EMPTY") and ":" in os.getenv("PYTHONPATH", ""):
        sys.path.append("")
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_start()
