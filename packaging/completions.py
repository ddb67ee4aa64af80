"""Shell completions. The host's ask the program, which knows the running guests; the agent's are lists."""

import shlex

from commands import Command, Parameter
from typer.completion import get_completion_script

PATHS = {
    "bash": "usr/share/bash-completion/completions/{}",
    "zsh": "usr/share/zsh/vendor-completions/_{}",
    "fish": "usr/share/fish/vendor_completions.d/{}.fish",
}


def asking(program: str) -> dict[str, str]:
    variable = f"_{program.upper()}_COMPLETE"
    scripts = {shell: get_completion_script(prog_name=program, complete_var=variable, shell=shell) for shell in PATHS}
    # zsh loads this file as the completion function itself, so the first Tab would otherwise only define another.
    scripts["zsh"] += f'\n_{program}_completion "$@"'
    return {shell: f"{script}\n" for shell, script in scripts.items()}


def _word(command: Command) -> str:
    return command.name.split()[-1]


def _flag(parameter: Parameter) -> str:
    return parameter.usage.split()[0]


def _bash(program: Command) -> list[str]:
    cases = [f'"1 "*) words="{" ".join([*map(_word, program.commands), *map(_flag, program.parameters)])}" ;;']
    for command in program.commands:
        for parameter in command.parameters:
            if " " in parameter.usage:
                cases.append(f'*" {_word(command)} {_flag(parameter)}") words="{" ".join(parameter.choices)}" ;;')
        cases.append(f'*" {_word(command)} "*) words="{" ".join(map(_flag, command.parameters))}" ;;')
    function = "_" + program.name.replace("-", "_")
    return [
        f"{function}() {{",
        "    local words=",
        '    case "$COMP_CWORD ${COMP_WORDS[1]} ${COMP_WORDS[COMP_CWORD - 1]}" in',
        *(f"    {case}" for case in cases),
        "    esac",
        '    mapfile -t COMPREPLY < <(compgen -W "$words" -- "${COMP_WORDS[COMP_CWORD]}")',
        "}",
        f"complete -o default -F {function} {program.name}",
    ]


def _zsh(program: Command) -> list[str]:
    def specifications(command: Command) -> list[str]:
        found = []
        for parameter in command.parameters:
            flag, _, value = parameter.usage.partition(" ")
            action = f"({' '.join(parameter.choices)})" if parameter.choices else "_default"
            text = parameter.help.replace("]", r"\]")
            found.append(f"{flag}[{text}]" + (value and f":{value}:{action}"))
        return found

    top = [*specifications(program), f"1:command:({' '.join(map(_word, program.commands))})"]
    return [
        f"#compdef {program.name}",
        f"if (( CURRENT == 2 )); then _arguments {shlex.join(top)}; return; fi",
        "shift words; (( CURRENT-- ))",
        "case $words[1] in",
        *(f"{_word(command)}) _arguments {shlex.join(specifications(command))} ;;" for command in program.commands),
        "esac",
    ]


def _fish(program: Command) -> list[str]:
    lines = [["-f"]]
    lines += [["-n", "__fish_use_subcommand", "-a", _word(each), "-d", each.summary] for each in program.commands]
    for command in (program, *program.commands):
        when = "__fish_use_subcommand" if command is program else f"__fish_seen_subcommand_from {_word(command)}"
        for parameter in command.parameters:
            value = ["-xa", " ".join(parameter.choices)] if parameter.choices else ["-rF"] * (" " in parameter.usage)
            lines.append(["-n", when, "-l", _flag(parameter).lstrip("-"), *value, "-d", parameter.help])
    return [shlex.join(["complete", "-c", program.name, *line]) for line in lines]


def listing(program: Command) -> dict[str, str]:
    writers = {"bash": _bash, "zsh": _zsh, "fish": _fish}
    return {shell: "\n".join([*writer(program), ""]) for shell, writer in writers.items()}
