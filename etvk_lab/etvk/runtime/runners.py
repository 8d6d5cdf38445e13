"""Where `executor_runner` runs: in a temporary folder of this machine, or of a phone."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

from ...base import platforms
from ...base.errors import LabError
from ...base.files import Location, user_path
from ...program import devices
from ..adb import Adb
from ..pte.toolchain import exporting

TIMEOUT = 300.0
_BUILDING = "https://github.com/pytorch/executorch/tree/main/docs/source/backends/vulkan"
_PHONE_FOLDER = "/data/local/tmp"
_MESSAGE_LINES = 12
_LOG_BYTES = 1 << 16


class RuntimeFailure(LabError):
    """ExecuTorch's runtime aborted, refused a file, or did not finish."""

    said: str = ""
    """The end of what it printed."""


class Runner:
    """A runner on this machine. Files go by plain names, which the lab chooses, in `folder`."""

    resizes = False
    """Whether one process can take inputs of several shapes."""

    def __init__(self, command: Sequence[str], device: str, timeout: float) -> None:
        self.command, self.device, self.timeout = list(command), device, timeout
        self.folder = Path(tempfile.mkdtemp(prefix="etvk_lab-"))
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.close = weakref.finalize(self, self._cleanup.close)
        self.variables = dict(os.environ)
        platforms.lend_loader(Path(sys.prefix), self.folder, self.variables)

    def send(self, *names: str) -> None:
        """Make these files of `folder` available to the runner."""

    def fetch(self, names: Sequence[str]) -> None:
        """Bring files that the runner wrote into `folder`, if they exist."""

    def remove(self, *names: str) -> None:
        for name in names:
            (self.folder / name).unlink(missing_ok=True)

    def _command_line(self, arguments: Sequence[str], process: str) -> list[str]:
        return [*self.command, *arguments]

    def start(self, arguments: Sequence[str]) -> Process:
        name = f"process-{secrets.token_hex(4)}"
        return Process(self, name, self._command_line(arguments, name))

    def stop(self, process: str) -> None:
        """End what a process that was killed here may have left running elsewhere."""

    def system_log(self, process: str) -> str:
        """The errors that a process logged elsewhere than in its output."""
        return ""

    def run(self, arguments: Sequence[str]) -> str:
        """The end of what it printed."""
        with contextlib.closing(self.start(arguments)) as process:
            process.wait()
            return process.output()

    @functools.cached_property
    def has_server_mode(self) -> bool:
        """Whether it can stay alive between calls. Older runners cannot."""
        with contextlib.closing(self.start(["--help"])) as process:
            with contextlib.suppress(RuntimeFailure):  # printing the help counts as a failure
                process.wait()
            return "server_mode" in process.output()


class Process:
    """One start of the runner. What it prints goes to a file, so it never waits for a reader."""

    def __init__(self, runner: Runner, name: str, command: list[str]) -> None:
        self._runner, self._name, self._log = runner, name, runner.folder / f"{name}.log"
        try:
            with self._log.open("wb") as log:
                # If this object is dropped, the runner's input closes, which ends a server.
                self._child = subprocess.Popen(
                    command,
                    cwd=runner.folder,
                    env=runner.variables,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # so that a wrapper's children can be ended with it
                )
        except OSError as error:
            raise LabError(
                f"Cannot start {command[0]}: {error.strerror}. A runner that was built for a "
                "phone needs adb=True."
            ) from error

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    def output(self) -> str:
        """The end of what it has printed."""
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - _LOG_BYTES))
            return log.read(_LOG_BYTES).decode(errors="replace")

    def write_line(self, line: str) -> None:
        assert self._child.stdin is not None
        with contextlib.suppress(OSError):  # it has ended, which the caller soon sees
            self._child.stdin.write(f"{line}\n".encode())
            self._child.stdin.flush()

    def wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(self._runner.timeout)
        if self._child.poll() != 0:
            raise self.failure()

    def failure(self) -> RuntimeFailure:
        """The error for a process that has not given its results."""
        code = self._child.poll()
        if code is None:
            what = f"did not finish in {self._runner.timeout:g} s (see timeout=)"
        elif code < 0:
            what = f"was ended by a signal ({signal.strsignal(-code)})"
        else:
            what = f"ended with status {code}"
        # Lines that start with "I " only report progress.
        printed = self._runner.system_log(self._name) + self.output()
        lines = [line for line in printed.splitlines() if line and not line.startswith("I ")]
        said = "\n".join(line[:400] for line in lines[-_MESSAGE_LINES:])
        message = f"The runtime {what}, on {self._runner.device}."
        if said:
            message += f" It said:\n{said}"
        elif code is not None:
            message += " It said nothing. A build with logging would."
        failure = RuntimeFailure(message)
        failure.said = said or what
        return failure

    def close(self) -> None:
        if self.running:
            if sys.platform == "win32":
                self._child.kill()
            else:
                os.killpg(self._child.pid, signal.SIGKILL)
            self._runner.stop(self._name)
        self._child.wait()
        with contextlib.suppress(OSError):
            assert self._child.stdin is not None
            self._child.stdin.close()
        self._log.unlink(missing_ok=True)


class Phone(Runner):
    """A runner on a phone, in a folder there that mirrors `folder`."""

    def __init__(self, runner: Path, phone: bool | str, timeout: float) -> None:
        self._adb = adb = Adb(phone, timeout)
        model = adb.shell("getprop", "ro.product.model", check=False).strip() or "the phone"
        super().__init__(["./executor_runner"], f"{model} ({adb.serial}), in ExecuTorch", timeout)
        self._remote = f"{_PHONE_FOLDER}/etvk_lab-{secrets.token_hex(8)}"
        self._pushed: dict[str, bytes] = {}
        self._cleanup.callback(adb.attempt, f"rm -rf {self._remote}")
        try:
            adb.shell("mkdir", "-p", self._remote)
            adb("push", str(runner), f"{self._remote}/executor_runner")
            adb.shell("chmod", "755", f"{self._remote}/executor_runner")
        except BaseException:
            self.close()
            raise

    def send(self, *names: str) -> None:
        for name in names:
            with (self.folder / name).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
            if self._pushed.pop(name, None) != digest:
                self._adb("push", str(self.folder / name), f"{self._remote}/{name}")
            self._pushed[name] = digest

    def fetch(self, names: Sequence[str]) -> None:
        there = self._adb.shell("ls", self._remote).split()
        for name in names:
            if name in there:
                self._adb("pull", f"{self._remote}/{name}", str(self.folder / name))

    def remove(self, *names: str) -> None:
        super().remove(*names)
        self._pushed = {name: digest for name, digest in self._pushed.items() if name not in names}
        if names:
            self._adb("shell", f"cd {self._remote} && rm -f {shlex.join(names)}")

    def _command_line(self, arguments: Sequence[str], process: str) -> list[str]:
        start = shlex.join([*self.command, *arguments])
        script = f"cd {self._remote} && echo $$ > {process}.pid && exec {start}"
        return [*self._adb.command, "shell", script]

    def stop(self, process: str) -> None:
        self._adb.attempt(f"kill -9 $(cat {self._remote}/{process}.pid)")

    def system_log(self, process: str) -> str:
        """A build with ExecuTorch's Android preset logs only to logcat."""
        pid = f"$(cat {self._remote}/{process}.pid)"
        return self._adb.attempt(f"logcat -d -v raw --pid={pid} -s ExecuTorch:E | tail -c 9999")


def open_runner(
    runner: Location | None, adb: bool | str | None, timeout: float = TIMEOUT
) -> Runner:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
        raise LabError(f"timeout= takes a positive number of seconds, below 1e6; got {timeout!r}.")
    if runner is None:
        if adb:
            raise LabError(
                "adb= needs runner=: your executor_runner, built for Android with the Vulkan "
                f"back end. The lab does not build ExecuTorch; see {_BUILDING}"
            )
        return _installed_runtime(timeout)
    path = user_path(runner).absolute()
    if not path.is_file():
        raise LabError(f"There is no runner at {str(path)!r}.")
    if adb:
        return Phone(path, adb, timeout)
    return Runner([str(path)], _local_device(), timeout)


def _local_device() -> str:
    """The runner does not say which device it took, so only a lone one can be named."""
    with contextlib.suppress(LabError):
        if len(found := devices()) == 1:
            return f"{found[0].name}, in ExecuTorch"
    return "this machine, in ExecuTorch"


def _installed_runtime(timeout: float) -> Runner:
    with exporting("load its runtime"):
        from executorch.runtime import Runtime

        backends = Runtime.get().backend_registry.registered_backend_names
    if "VulkanBackend" not in backends:
        raise LabError(
            "The installed ExecuTorch has no Vulkan back end in its runtime. Pass runner=: an "
            "executor_runner built with EXECUTORCH_BUILD_VULKAN=ON, and adb=True if it is for a "
            f"phone. The lab does not build ExecuTorch; see {_BUILDING}"
        )
    # -P keeps the script's own folder, and so the lab's module names, off the import path.
    command = [sys.executable, "-P", str(Path(__file__).with_name("wheel_runner.py"))]
    runner = Runner(command, _local_device(), timeout)
    runner.resizes = runner.has_server_mode = True
    return runner
