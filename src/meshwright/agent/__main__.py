"""The agent's own programs: `node`, `probe` and `guard`. See `agent_command`."""

import sys
from pathlib import Path


def main(program: str, *arguments: str) -> int:
    if program == "node":
        from meshwright.agent.node import run_launched

        return run_launched(*arguments)
    if program == "probe":
        from meshwright.agent.readiness import wait_until_ready

        return wait_until_ready(*arguments)
    from meshwright.agent.guard import run_for_parent

    return run_for_parent(*arguments)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))
    sys.exit(main(*sys.argv[1:]))
