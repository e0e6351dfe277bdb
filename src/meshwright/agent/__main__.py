"""The agent's own programs: `node`, `check`, `probe`, `redact` and `guard`. See `agent_command`."""

import os
import sys
from pathlib import Path


def main(program: str, *arguments: str) -> int:
    if program == "node":
        from meshwright.agent.node import run_launched

        return run_launched(*arguments)
    if program == "check":
        from meshwright.agent.check_round import run_round

        return run_round(*arguments)
    if program == "probe":
        from meshwright.agent.readiness import wait_until_ready

        return wait_until_ready(*arguments)
    if program == "redact":
        from meshwright.base.secrets import Redactor

        redactor = Redactor(os.environ)
        for line in sys.stdin.buffer:
            os.write(sys.stdout.fileno(), redactor.data(line))
        return 0
    from meshwright.agent.guard import run_for_parent

    return run_for_parent(*arguments)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))
    sys.exit(main(*sys.argv[1:]))
