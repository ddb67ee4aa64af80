"""Man pages, from the commands' help."""

import os
import re
import time
from collections.abc import Iterable

from commands import Command, Parameter

from vnuioa import __version__

EXIT_STATUS = (".SH EXIT STATUS", "0 on success, 1 on failure, 2 on bad usage or input.")
FILES = {
    "vnuioa": {
        "/etc/vnuioa/config.toml": "The configuration. The package begins it in observe mode.",
        "/etc/libvirt/hooks/qemu.d/vnuioa": "The hook that `vnuioa setup` installs.",
        "/var/lib/vnuioa, /run/vnuioa": "The journal, the history and the daemon's published state.",
    },
    "vnuioa-agent": {"/etc/default/vnuioa-agent": "The options of vnuioa-agent.service and vnuioa-echo.service."},
}


def _roff(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
    text = re.sub("`(.*?)`", r"\\fB\1\\fR", text)
    text = re.sub("[^\0-\x7f]", lambda match: rf"\[u{ord(match[0]):04X}]", text)
    return re.sub(r"^\.", r"\\&.", text, flags=re.M).replace("\n\n", "\n.PP\n")


def _usage(parameter: Parameter) -> str:
    flag, _, value = parameter.usage.partition(" ")
    if not flag.startswith("-"):
        return rf"\fI{_roff(parameter.usage)}\fR"
    return rf"\fB{_roff(flag)}\fR" + (value and rf" \fI{_roff(value.strip('<>'))}\fR")


def _terms(pairs: Iterable[tuple[str, str]]) -> list[str]:
    return [f".TP\n{term}\n{_roff(text)}" for term, text in pairs]


def _parameters(command: Command) -> list[str]:
    return _terms((_usage(parameter), parameter.help) for parameter in command.parameters)


def page_name(command: Command) -> str:
    return command.name.replace(" ", "-")


def _page(command: Command, sections: list[str], see_also: str) -> str:
    date = time.strftime("%Y-%m-%d", time.gmtime(float(os.environ.get("SOURCE_DATE_EPOCH", 0)) or None))
    arguments = [_usage(parameter) for parameter in command.parameters if not parameter.usage.startswith("-")]
    lines = [
        f'.TH {_roff(page_name(command).upper())} 8 {date} "vNUIOA {__version__}" "System administration"',
        ".nh\n.ad l\n.SH NAME",
        rf"{_roff(page_name(command))} \- {_roff(command.summary.replace('`', '').rstrip('.'))}",
        ".SH SYNOPSIS",
        " ".join([rf"\fB{_roff(command.name)}\fR [\fIOPTIONS\fR]", *arguments]),
        *([r"\fICOMMAND\fR ..."] if command.commands else []),
        f".SH DESCRIPTION\n{_roff(command.description)}",
        ".SH OPTIONS",
        *_parameters(command),
        *sections,
        *EXIT_STATUS,
    ]
    if files := FILES.get(command.name):
        lines += [".SH FILES", *_terms((rf"\fI{_roff(path)}\fR", text) for path, text in files.items())]
    return "\n".join([*lines, f".SH SEE ALSO\n.BR {_roff(see_also)} (8)\n"])


def host_pages(host: Command) -> dict[str, str]:
    """An index, and a page for each command."""
    index = _terms((f".BR {_roff(page_name(command))} (8)", command.summary) for command in host.commands)
    pages = {host.name: _page(host, [".SH COMMANDS", *index], "vnuioa-agent")}
    for command in host.commands:
        pages[page_name(command)] = _page(command, [f".SH EXAMPLE\n.nf\n{_roff(command.example)}\n.fi"], host.name)
    return pages


def agent_page(agent: Command) -> str:
    sections = [".SH COMMANDS"]
    for command in agent.commands:
        sections += [f".SS {_roff(command.name)}", _roff(command.description), *_parameters(command)]
        sections.append(f".PP\nExample: {_roff(f'`{command.example}`')}")
    return _page(agent, sections, "vnuioa")
