"""The side of a validation that runs in the engine's own environment."""

import json
import os
import sys
import traceback
from pathlib import Path

_CASES, _ANSWERS = map(Path, sys.argv[1:3])


def answer(understand):
    """Write what the engine makes of each case, or its complaint."""
    answers = []
    for case in json.loads(_CASES.read_text()):
        os.environ.update(case["env"])
        try:
            answers.append({"understood": understand(case)})
        except (Exception, SystemExit):
            answers.append({"refused": traceback.format_exc(limit=-3)})
    _ANSWERS.write_text(json.dumps(answers))
