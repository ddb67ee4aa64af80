"""The stored calibrations."""

import msgspec
from msgspec import Struct

from vnuioa.errors import Failure
from vnuioa.files import remove_file, store_json
from vnuioa.model.calibration import Calibration
from vnuioa.model.settings import Settings

VERSION = 1


class _Header(Struct):
    version: int


class _Stored(_Header):
    nics: dict[str, Calibration]  # by PCI address


class CalibrationFile:
    def __init__(self, settings: Settings) -> None:
        self._path = f"{settings.state_dir}/calibration.json"

    def load(self) -> dict[str, Calibration]:
        try:
            with open(self._path, "rb") as file:
                data = file.read()
            if (version := msgspec.json.decode(data, type=_Header).version) > VERSION:
                raise Failure(f"{self._path} has format {version}, from a newer vNUIOA")
            return msgspec.json.decode(data, type=_Stored).nics
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except msgspec.DecodeError as error:
            raise Failure(f"{self._path} is damaged; `vnuioa calibrate --forget` removes it") from error
        except OSError as error:
            raise Failure(f"cannot read {self._path}: {error.strerror}") from error

    def read(self) -> tuple[dict[str, Calibration], tuple[str, ...]]:
        """With a note instead of a failure: node distances will do."""
        try:
            return self.load(), ()
        except Failure as error:
            return {}, (f"Calibration is not used: {error}",)

    def store(self, nics: dict[str, Calibration]) -> None:
        if nics:
            store_json(self._path, _Stored(VERSION, nics))
        else:
            remove_file(self._path)
