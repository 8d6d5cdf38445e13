"""Talks to one Android phone through `adb`."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess

from ..base.capabilities import Limits
from ..base.errors import LabError
from ..base.profiles import vkjson_offer

_CLEAN_UP_SECONDS = 20


class Adb:
    """Commands for one phone: that with this serial, or for True, the one that adb would take."""

    def __init__(self, phone: bool | str, timeout: float) -> None:
        if not isinstance(phone, bool | str):
            raise LabError(f"adb= takes True, or a phone's serial as text; got {phone!r}.")
        program = shutil.which("adb")
        if program is None:
            raise LabError("adb is not on the PATH. It comes with Android's SDK Platform Tools.")
        self.command, self.timeout = [os.path.abspath(program)], timeout
        self.serial = self._choose(phone if isinstance(phone, str) else os.getenv("ANDROID_SERIAL"))
        self.command += ["-s", self.serial]

    def _choose(self, serial: str | None) -> str:
        listing = self("devices").partition("attached")[2].strip()
        ready = re.findall(r"(?m)^(.+)\tdevice\s*$", listing)  # a serial may hold spaces
        if serial in ready or (not serial and len(ready) == 1):
            return serial or ready[0]
        if serial:
            problem = f"The phone {serial!r} is not ready."
        elif ready:
            problem = "There are several phones. Pass one's serial as adb=, or set ANDROID_SERIAL."
        else:
            problem = "No phone is ready. Connect one, and allow USB debugging on it."
        raise LabError(f"{problem} `adb devices` lists:\n{listing or 'no devices'}")

    def __call__(self, *words: str, check: bool = True, timeout: float | None = None) -> str:
        timeout = timeout or self.timeout
        try:
            done = subprocess.run(
                [*self.command, *words],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise LabError(f"`adb {words[0]}` did not finish in {timeout:g} s.") from None
        except OSError as error:
            raise LabError(f"Cannot start adb: {error.strerror}.") from error
        if done.returncode and check:
            raise LabError(f"`adb {words[0]}` failed: {(done.stderr or done.stdout).strip()}")
        return "" if done.returncode else done.stdout

    def shell(self, *words: str, check: bool = True) -> str:
        return self("shell", shlex.join(words), check=check)

    def limits(self) -> Limits:
        """Those that the phone's Vulkan driver reports."""
        printed = self.shell("cmd", "gpu", "vkjson")
        try:
            return Limits.from_offer(vkjson_offer(json.loads(printed)))
        except (LookupError, TypeError, ValueError):
            raise LabError(
                f"{self.serial} reports no Vulkan device. `cmd gpu vkjson` printed: {printed[:200]}"
            ) from None

    def attempt(self, script: str) -> str:
        """A step after the work, which a phone that has gone must not turn into an error."""
        with contextlib.suppress(LabError):
            return self("shell", script, timeout=_CLEAN_UP_SECONDS)
        return ""
