"""A stand-in for an Android device: it speaks adb's wire protocol on the loopback interface.

Its shell is the host's, with the device's folders moved under a temporary root. Its runners take
the real ones' flags. qnn_executor_runner runs the pushed file on the stock runtime, and
qnn-net-run runs the pushed context on the emulator.
"""

import argparse
import contextlib
import io
import json
import math
import os
import queue
import socketserver
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import stock

from hexport.backend.errors import HexportError
from hexport.backend.qnn.emulator import EmulatedContext
from hexport.runtime import pte, tensors

_HEADER = struct.Struct("<4s5I")
_VERSION, _LARGEST = 0x01000001, 256 * 1024
_FOLDERS = ("/data/local/tmp", "/vendor/lib64", "/sys/devices/soc0")
_ONE_RUN_AT_A_TIME = threading.Lock()
_CLIENT = """#!{python} -S
import json, os, socket, sys
with socket.create_connection(("127.0.0.1", int(os.environ["STANDIN_PORT"]))) as link:
    request = [sys.argv, os.getcwd(), dict(os.environ, PID=str(os.getpid()))]
    link.sendall(json.dumps(request).encode() + b"\\n")
    status, said = json.load(link.makefile())
print(said, file=sys.stderr)
sys.exit(status)
"""


def make_sdk(root, version="2.51.0", archs=(73, 75)):
    """The layout of Qualcomm's SDK, with ExecuTorch's runner in it too."""
    libraries = [f"aarch64-android/libQnn{n}.so" for n in ("Htp", "System", "HtpNetRunExtensions")]
    for arch in archs:
        libraries += [
            f"aarch64-android/libQnnHtpV{arch}Stub.so",
            f"hexagon-v{arch}/unsigned/libQnnHtpV{arch}Skel.so",
        ]
    contents = {f"lib/{name}": name for name in libraries} | {"sdk.yaml": f"version: {version}\n"}
    for tool in ("qnn-net-run", "qnn-profile-viewer", "qnn_executor_runner"):
        contents[f"bin/aarch64-android/{tool}"] = _CLIENT.format(python=sys.executable)
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


class Abort(Exception):
    """The tool would have failed, saying this."""


def _flags(argv, values, switches=()):
    parser = argparse.ArgumentParser(allow_abbrev=False, exit_on_error=False)
    for name in values:
        parser.add_argument(f"--{name}")
    for name in switches:
        parser.add_argument(f"--{name}", action="store_true")
    return parser.parse_args(argv[1:])


def _executor_runner(argv, cwd):
    values = "model_path input_list_path output_folder_path method_index iteration warm_up".split()
    flags = _flags(argv, values, ["shared_buffer"])
    data, calls = (cwd / flags.model_path).read_bytes(), []
    name, method = list(pte.read(data).items())[int(flags.method_index)]
    for backend in {each.backend for each in method.delegates} - {"QnnBackend"}:
        if backend not in Path(argv[0]).read_text():
            raise Abort(f"Backend {backend} is not registered.")

    def read(file, spec):
        """It knows no strides: a file holds the tensor as the program stores it."""
        flat = tensors.from_bytes((cwd / file).read_bytes(), spec.dtype, [math.prod(spec.shape)])
        return tensors.in_dim_order(flat, spec.shape, spec.dim_order)

    for line in (cwd / flags.input_list_path).read_text().splitlines():
        raws = zip(line.split(" "), method.inputs, strict=True)
        calls.append((name, [read(file, method.values[index]) for file, index in raws]))
    each = int(flags.warm_up) + int(flags.iteration)  # All of these advance the state.
    answers = stock.run_calls(data, [call for call in calls for _ in range(each)])
    for sample, outputs in enumerate(answers[each - 1 :: each]):
        for position, (output, index) in enumerate(zip(outputs, method.outputs, strict=True)):
            raw = tensors.to_bytes(output.permute(method.values[index].dim_order))
            (cwd / flags.output_folder_path / f"output_{sample}_{position}.raw").write_bytes(raw)
    times = [
        f"I 00:00 executorch] 1 inference took {ms} ms, avg {ms} ms" for ms in _times(len(calls))
    ]
    return "\n".join(
        [*times, f"I 00:01 executorch] Total {len(calls)} inference took 99 ms, avg 9 ms"]
    )


def _times(count):
    """Made up: a slow first run, then 1 ms, 2 ms and so on."""
    return [50.0, *map(float, range(1, count))]


def _net_run(argv, cwd):
    values = "backend retrieve_context input_list output_dir profiling_level config_file".split()
    flags = _flags(argv, values, ["use_native_input_files", "use_native_output_files"])
    context = EmulatedContext((cwd / flags.retrieve_context).read_bytes())
    lists = zip(context.info.graphs.items(), flags.input_list.split(","), strict=True)
    (((name, graph), listed),) = (pair for pair in lists if pair[1] != "__")
    lines = (cwd / listed).read_text().splitlines()
    own = cwd / flags.output_dir / (name if len(context.info.graphs) > 1 else "")
    for sample, line in enumerate(lines):
        inputs = {
            key: np.fromfile(cwd / file, np.uint8)
            for key, file in (entry.split(":=") for entry in line.split())
        }
        (folder := own / f"Result_{sample}").mkdir(parents=True)
        for tensor, output in zip(graph.outputs, context.run(name, inputs), strict=True):
            output.tofile(folder / f"{tensor.name}_native.raw")
    rows = (
        f"0,EXECUTE,{ms * 1000:.0f},US,NETRUN,ROOT,Graph 0: {name}" for ms in _times(len(lines))
    )
    (cwd / flags.output_dir / "qnn-profiling-data_0.log").write_text("\n".join(rows) + "\n")
    return "Finished Executing Graphs"


def _profile_viewer(argv, cwd):
    flags = _flags(argv, ["input_log", "output"])
    (cwd / flags.output).write_text((cwd / flags.input_log).read_text())
    return ""


_TOOLS = {
    "qnn_executor_runner": _executor_runner,
    "qnn-net-run": _net_run,
}


class _Tool(socketserver.StreamRequestHandler):
    def handle(self):
        argv, cwd, environment = json.loads(self.rfile.readline())
        with contextlib.suppress(OSError):
            self.wfile.write(
                json.dumps(self.server.device.run_tool(argv, Path(cwd), environment)).encode()
            )


class _Stream(io.RawIOBase):
    """One service on a connection, as a file."""

    def __init__(self, link, ours, theirs):
        self.link, self.ids = link, (ours, theirs)
        self.arrived, self.acknowledged, self.left = queue.Queue(), threading.Semaphore(0), b""

    def read(self, count):
        while len(self.left) < count:
            if not (more := self.arrived.get()):
                raise EOFError
            self.left += more
        taken, self.left = self.left[:count], self.left[count:]
        return taken

    def write(self, data):
        for start in range(0, len(data), _LARGEST):
            self.link.send(b"WRTE", *self.ids, data[start : start + _LARGEST])
            self.acknowledged.acquire(timeout=10)


class _Link(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def send(self, command, first, second, data=b""):
        magic = int.from_bytes(command, "little") ^ 0xFFFFFFFF
        with self.sending:
            self.wfile.write(
                _HEADER.pack(command, first, second, len(data), sum(data) & 0xFFFFFFFF, magic)
                + data
            )

    def handle(self):
        device, streams, self.sending = self.server.device, {}, threading.Lock()
        device.links.append(self.connection)
        while len(header := self.rfile.read(_HEADER.size)) == _HEADER.size:
            command, theirs, ours, length, _, _ = _HEADER.unpack(header)
            data = self.rfile.read(length)
            if command == b"CNXN" and device.authorized:
                self.send(b"CNXN", _VERSION, _LARGEST, b"device::ro.product.name=standin;features=")
            elif command == b"CNXN" or (command == b"AUTH" and theirs == 2):
                self.send(b"AUTH", 1, 0, os.urandom(20))
            elif command == b"OPEN":
                streams[theirs] = stream = _Stream(self, theirs, theirs)
                self.send(b"OKAY", theirs, theirs)
                threading.Thread(
                    target=self.serve, args=(stream, data.rstrip(b"\0").decode()), daemon=True
                ).start()
            elif command == b"WRTE":
                streams[ours].arrived.put(data)
                self.send(b"OKAY", ours, theirs)
            elif command == b"OKAY":
                streams[ours].acknowledged.release()
            elif command == b"CLSE" and ours in streams:
                streams[ours].arrived.put(b"")

    def serve(self, stream, service):
        kind, _, command = service.partition(":")
        with contextlib.suppress(EOFError, OSError, ValueError):
            if kind == "shell":
                stream.write(self.server.device.shell(command))
            else:
                self.server.device.sync(stream)
            self.send(b"CLSE", *stream.ids)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, handler, device):
        super().__init__(("127.0.0.1", 0), handler)
        self.device = device
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, address):
        """A link that is cut is one of the faults under test."""


class StandIn:
    def __init__(self, root, soc="QCS9100", authorized=True):
        self.root, self.authorized, self.links = root, authorized, []
        self.fault = None
        """hang, silent, crash, short, wrong, full or unplug."""
        self.runs, self.processes, self.command, self.configuration = 0, [], None, None
        """Of the last runner. The configuration is what qnn-net-run's extensions were told."""
        for folder in (*_FOLDERS, "/bin"):
            (root / folder[1:]).mkdir(parents=True)
        (root / "vendor/lib64/libcdsprpc.so").touch()
        getprop = root / "bin/getprop"
        getprop.write_text(
            f"#!/bin/sh\ncase $1 in ro.soc.model) echo {soc};; *abi) echo arm64-v8a;; esac\n"
        )
        getprop.chmod(0o755)
        # Before toybox 0.8.9, Android's signals only its own child.
        (root / "bin/timeout").write_text('#!/bin/sh\nexec /usr/bin/timeout --foreground "$@"\n')
        (root / "bin/timeout").chmod(0o755)
        self._servers = _Server(_Link, self), _Server(_Tool, self)
        self.serial = f"127.0.0.1:{self._servers[0].server_address[1]}"

    def _moved(self, text):
        for folder in _FOLDERS:
            text = text.replace(folder, f"{self.root}{folder}")
        return text

    def shell(self, command):
        environment = {
            "PATH": f"{self.root}/bin:/usr/bin:/bin",
            "STANDIN_PORT": str(self._servers[1].server_address[1]),
        }
        said = tempfile.TemporaryFile()  # noqa: SIM115 - a pipe would wait for what is left running
        subprocess.run(
            ["sh", "-c", self._moved(command)],
            cwd=self.root,
            env=environment,
            stdout=said,
            stderr=said,
            check=False,
        )
        said.seek(0)
        return said.read()

    def sync(self, stream):
        def packet():
            kind, length = struct.unpack("<4sI", stream.read(8))
            return kind, b"" if kind == b"DONE" else stream.read(length)

        while (request := packet())[0] != b"QUIT":
            kind, path = request[0], self._moved(request[1].decode())
            if kind == b"STAT":
                found = Path(path).stat() if Path(path).exists() else None
                fields = (found.st_mode, found.st_size, int(found.st_mtime)) if found else (0, 0, 0)
                stream.write(b"STAT" + struct.pack("<3I", *fields))
            elif kind == b"RECV":
                data = Path(path).read_bytes()
                chunks = (data[start : start + 65536] for start in range(0, len(data), 65536))
                stream.write(
                    b"".join(b"DATA" + struct.pack("<I", len(c)) + c for c in chunks)
                    + b"DONE\0\0\0\0"
                )
            elif kind == b"SEND":
                data = b"".join(chunk for _, chunk in iter(packet, (b"DONE", b"")))
                if self.fault == "full":
                    stream.write(b"FAIL" + struct.pack("<I", 23) + b"No space left on device")
                    return
                target = Path(path.rpartition(",")[0])
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(data)
                stream.write(b"OKAY\0\0\0\0")

    def run_tool(self, argv, cwd, environment):
        def has(variable, separator, pattern):
            return any(
                any(Path(folder).glob(pattern)) for folder in environment[variable].split(separator)
            )

        if Path(argv[0]).name == "qnn-profile-viewer":
            return 0, _profile_viewer(argv, cwd)
        if not (
            has("LD_LIBRARY_PATH", ":", "libQnnHtpV*Stub.so")
            and has("ADSP_LIBRARY_PATH", ";", "*Skel.so")
        ):
            return 1, "Failed to load skel, error: 4000"
        self.command = argv
        self.processes.append(int(environment["PID"]))
        if "--config_file" in argv:
            config = json.loads((cwd / argv[argv.index("--config_file") + 1]).read_text())
            extensions = config["backend_extensions"]
            if not has("LD_LIBRARY_PATH", ":", extensions["shared_library_path"]):
                return 1, "Unable to load backend extensions lib"
            self.configuration = json.loads((cwd / extensions["config_file_path"]).read_text())
        if self.fault == "hang":
            time.sleep(30)
        if self.fault == "unplug":
            self.close()
        if self.fault in ("hang", "silent", "crash", "unplug"):
            return (139, "Segmentation fault") if self.fault == "crash" else (0, "")
        with _ONE_RUN_AT_A_TIME:
            self.runs += 1
            try:
                said = _TOOLS[Path(argv[0]).name](argv, cwd)
            except (Abort, HexportError, RuntimeError) as error:
                return 134, str(error)
        for output in cwd.glob("outputs/**/*.raw") if self.fault == "short" else ():
            output.write_bytes(output.read_bytes()[:3])
        for output in cwd.glob("outputs/**/*.raw") if self.fault == "wrong" else ():
            output.write_bytes(bytes(output.stat().st_size))
        return 0, said

    def close(self):
        self._servers[0].shutdown()
        self._servers[0].server_close()
        for link in self.links:
            with contextlib.suppress(OSError):
                link.shutdown(2)
