"""What the user has chosen on the screen, kept in the workspace so that it outlasts the kernel."""

import json
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.workspace.store import write_atomically

FILE = "screen.json"
FORMAT = 1


class Choices:
    """Values that JSON can hold, by section and name. Losing them costs little, so no fault of the file is an error."""

    def __init__(self, workspace: Path) -> None:
        self._path = workspace / FILE
        self._sections: dict[str, dict[str, Any]] = {}
        self._is_newer = False
        self._lock = threading.Lock()
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads(self._path.read_bytes())
            self._is_newer = stored["format"] > FORMAT
            if not self._is_newer:
                self._sections = {name: dict(values) for name, values in stored["choices"].items()}

    def get(self, section: str, name: str, default: Any) -> Any:
        """Return the stored value, if it is of the default's type."""
        value = self._sections.get(section, {}).get(name)
        return value if isinstance(value, type(default)) else default

    def put(self, section: str, name: str, value: Any) -> None:
        with self._lock:
            values = self._sections.setdefault(section, {})
            if values.get(name) == value:
                return
            values[name] = value
            if self._is_newer:
                return  # a later release's file is left as it is
            content = json.dumps({"format": FORMAT, "choices": self._sections}, indent=1)
            with suppress(OSError):  # the workspace may be read-only
                write_atomically(self._path, content.encode())
