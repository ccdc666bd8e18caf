"""A process group that ends when this process does, however it ends."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

# This watchdog kills its process group when its stdin closes, which happens when the parent dies, even by
# SIGKILL. A thread in the child could not do that, because no thread runs during a long C call.
_WATCHDOG = ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"]


class ProcessGroup:
    """Runs a command, and kills it with everything that it started. Windows kills only the command."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        """`options` are those of `subprocess.Popen`."""
        self._watchdog: Any = None
        if os.name == "posix":
            self._watchdog = subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0)
        try:
            group = self._watchdog and self._watchdog.pid
            self.process: Any = subprocess.Popen(command, process_group=group, **options)
        except BaseException:
            if self._watchdog:
                self._watchdog.communicate()
            raise

    def kill(self) -> None:
        if self._watchdog and self._watchdog.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
                os.killpg(self._watchdog.pid, signal.SIGKILL)
        self.process.kill()

    def close(self) -> int:
        """Kill what is left of the group, and return the command's exit status."""
        self.kill()
        for ended in filter(None, (self.process, self._watchdog)):
            with suppress(BrokenPipeError), ended:  # closes its pipes and waits for it
                pass
        return self.process.wait()
