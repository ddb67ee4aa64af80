"""The controller's half of the survey module: lends the package file to a host that needs it."""

from __future__ import annotations

import os
from typing import Any

from ansible.plugins.action import ActionBase


class ActionModule(ActionBase):
    def run(self, tmp: None = None, task_vars: dict[str, Any] | None = None) -> dict[str, Any]:
        super().run(tmp, task_vars)
        arguments, shell = dict(self._task.args), self._connection._shell
        package = arguments.pop("package", None)
        try:
            if package and not arguments.get("installed"):
                source = self._loader.get_real_file(os.path.abspath(os.path.expanduser(package)), decrypt=False)
                directory = shell.tmpdir or self._make_tmp_path()
                arguments["package"] = shell.join_path(directory, os.path.basename(source))
                self._transfer_file(source, arguments["package"])
                self._fixup_perms2((directory, arguments["package"]), execute=False)
            return self._execute_module("vnuioa.vnuioa.survey", arguments, task_vars=task_vars)
        finally:
            self._remove_tmp_path(shell.tmpdir)
