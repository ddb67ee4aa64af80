# The tools come from the checkout's own environment (`make lint` installs it), so they are the ones that CI runs.
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff, language: system, entry: .venv/bin/ruff check --fix --force-exclude, types: [python]}
      - {id: format, name: ruff format, language: system, entry: .venv/bin/ruff format --force-exclude, types: [python]}
      - {id: mypy, name: mypy, language: system, entry: .venv/bin/mypy, files: ^vnuioa/, pass_filenames: false}
      - {id: layers, name: layers, language: system, entry: .venv/bin/lint-imports, files: ^vnuioa/, pass_filenames: false}
      - {id: conflicts, name: conflict markers, language: pygrep, entry: '^(<{7}|>{7}) ', types: [text]}
