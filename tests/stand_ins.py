"""Stand-ins for `executor_runner` and `adb`, as real programs that the lab starts.

The runner executes a `.pte` on the CPU runtime of ExecuTorch's wheel. Importing that takes seconds,
so the program only passes its arguments and input to a thread of the test, which does the work.
That runtime has no Vulkan back end, but first the stand-in refuses whatever `gaps.py` lists.
"""

import json
import shutil
import socketserver
import sys
import tempfile
import threading
from pathlib import Path

from etvk_lab.etvk.pte.gaps import gaps_in
from etvk_lab.etvk.runtime import wheel_runner
from etvk_lab.importers.pte import read_whole

RUNNER = """
import json, os, socket, sys, threading
link = socket.socket(socket.AF_UNIX)
link.connect(ADDRESS)
link.sendall(json.dumps([os.getpid(), os.getcwd(), sys.argv[1:]]).encode() + b"\\n")

def forward():
    while chunk := os.read(0, 4096):
        link.sendall(chunk)
    link.shutdown(socket.SHUT_WR)

threading.Thread(target=forward, daemon=True).start()
message = link.makefile().read()
# A build for Android logs to logcat, and prints only what concerns its flags.
if "LOGCAT" in os.environ and "flag" not in message.lower():
    sys.stderr = open(os.environ["LOGCAT"] + "/--pid=" + str(os.getpid()), "w")
print(message, file=sys.stderr, flush=True)
os._exit(134 if message else 0)
"""

ADB = """
import json, os, shutil, sys
words = sys.argv[1:]
with open(HOME + "/commands", "a") as log:
    print(json.dumps(words), file=log)
if words == ["devices"]:
    print("* daemon started successfully\\nList of devices attached")
    sys.exit(print(open(HOME + "/devices").read()))
if words[0] != "-s" or words[1] + "\\tdevice" not in open(HOME + "/devices").read():
    sys.exit("adb: device not found")
command, *rest = (word.replace("/data/local/tmp", HOME + "/phone") for word in words[2:])
if command == "shell":  # as adb does, it joins its arguments without quoting them
    tools = 'getprop() { echo Model 9; }; logcat() { cat "$LOGCAT/$4"; }; '
    tools += 'cmd() { cat "$LOGCAT/$1-$2"; }; '
    os.environ["LOGCAT"] = HOME
    os.execvp("sh", ["sh", "-c", tools + " ".join(rest)])
shutil.copyfile(*rest)
"""


def _write_program(path, code, **constants):
    lines = [f"#!{sys.executable} -IS", *(f"{k} = {str(v)!r}" for k, v in constants.items()), code]
    path.write_text("\n".join(lines))
    path.chmod(0o755)


class StandInRunner:
    """Set its attributes to make it a runner with a fault, or an older one."""

    def __init__(self, path):
        self.path, self.pids, self.models = path, [], []
        self.rewrite = None
        """Changes a file's bytes before it runs. A renamed op gets a wrong kernel, or none."""
        self.lacks = ()
        self.dump = None
        """A recorded ETDump to give, in place of running a file that needs Vulkan."""
        self.hangs = False
        self._folder = Path(tempfile.mkdtemp())  # a socket's path must be short
        self._done = threading.Event()
        outer = self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                try:
                    outer._run(*json.loads(self.rfile.readline()), map(bytes.decode, self.rfile))
                except Exception as error:
                    self.wfile.write(f"I a note on progress\nF {error}".encode())

        self._server = socketserver.ThreadingUnixStreamServer(str(self._folder / "s"), Handler)
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        _write_program(path, RUNNER, ADDRESS=self._folder / "s")

    def _run(self, pid, folder, words, lines):
        self.pids.append(pid)
        if words == ["--help"]:
            raise RuntimeError("Flags:" if "server_mode" in self.lacks else "Flags: -server_mode")
        flags = dict(word.removeprefix("--").partition("=")[::2] for word in words)
        if unknown := flags.keys() & self.lacks:
            raise RuntimeError(f"ERROR: unknown command line flag {unknown.pop()!r}")
        if self.hangs:
            self._done.wait()
            return
        if self.dump and "etdump_path" in flags:
            shutil.copyfile(self.dump, Path(folder, flags["etdump_path"]))
            return
        model = Path(folder, flags["model_path"]).read_bytes()
        self.models.append(model)
        copy = self._folder / f"{pid}.pte"
        copy.write_bytes(self.rewrite(model) if self.rewrite else model)
        if b"VulkanBackend" in model and not self.rewrite:
            for _, op, gap in gaps_in(read_whole(copy)):
                raise RuntimeError(f"{op}: {gap.reason}")
        wheel_runner.main([*words, f"--model_path={copy}"], lines, Path(folder))

    def close(self):
        self._done.set()
        self._server.shutdown()
        self._server.server_close()
        shutil.rmtree(self._folder)


class StandInAdb:
    """Its phone is a folder, and its phone's shell is `sh`."""

    def __init__(self, home):
        self.home, self.phone = home, home / "phone"
        self.phone.mkdir(parents=True)
        self.attach("A1\tdevice")
        _write_program(home / "adb", ADB, HOME=home)

    def attach(self, *lines):
        (self.home / "devices").write_text("\n".join(lines))

    @property
    def pushed(self):
        commands = map(json.loads, (self.home / "commands").read_text().splitlines())
        return [Path(words[-1]).name for words in commands if "push" in words]
