"""usage: describe.py HOST_ROOT AGENT_ROOT

Writes the man pages and completions. `stage` runs it with the staged code on the path, so they describe that code.
"""

import sys
from pathlib import Path

import commands
import completions
import manuals
from stage import write


def describe(root: Path, program: str, pages: dict[str, str], scripts: dict[str, str]) -> None:
    for name, page in pages.items():
        write(root / f"usr/share/man/man8/{name}.8", page)
    for shell, script in scripts.items():
        write(root / completions.PATHS[shell].format(program), script)


if __name__ == "__main__":
    host, agent = commands.host(), commands.agent()
    describe(Path(sys.argv[1]), host.name, manuals.host_pages(host), completions.asking(host.name))
    describe(Path(sys.argv[2]), agent.name, {agent.name: manuals.agent_page(agent)}, completions.listing(agent))
