"""A real S3 server on loopback, and a link to it that a test can hold up."""

import contextlib
import json
import socket
import subprocess
import threading

from . import ROOT, wait_for
from .clusters import execute, unavailable
from .processes import free_port

WEED = [ROOT / "scripts" / "tool.sh", "weed"]
BUCKET = "checkpoints"


class Server:
    def __init__(self, folder):
        if execute(*WEED, "version", check=False).returncode:
            unavailable("the tests on S3 need SeaweedFS: put `weed` on PATH, or install micromamba")
        ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        keys = [{"accessKey": "test", "secretKey": "test-secret"}]
        (folder / "s3.json").write_text(
            json.dumps({"identities": [{"name": "test", "credentials": keys, "actions": ["Admin"]}]})
        )
        flags = {
            **ports,
            **{
                "dir": folder,
                "ip": "127.0.0.1",
                "ip.bind": "127.0.0.1",
                "master.telemetry": "false",
                "master.peers": "none",
            },
            **{"master.volumeSizeLimitMB": 256, "volume.max": 64, "volume.minFreeSpace": "100MiB"},
            **{"s3": "true", "s3.config": folder / "s3.json", "s3.port.iceberg": 0},
        }
        self.port = ports["s3.port"]
        with (folder / "log").open("w") as log:
            command = [*WEED, "server", *(f"-{name}={value}" for name, value in flags.items())]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
        try:
            wait_for(self._listens, f"SeaweedFS, whose log is in {folder}")
            master = f"-master=127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"
            execute(*WEED, "shell", master, input=f"s3.bucket.create -name {BUCKET}\n")
        except BaseException:
            self.stop()
            raise

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _listens(self):
        assert self._process.poll() is None, "SeaweedFS has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Link:
    """Passes connections on to the server. While it is held, they stall after `allowance` more bytes."""

    def __init__(self, server):
        self._server = server
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._open = threading.Event()
        self._allowance = 0
        self.stalled = threading.Event()
        self.bytes_read = 0
        self.release()
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def variables(self):
        """With all of these given, no client looks for an endpoint or for credentials elsewhere."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._listener.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_REGION": "us-east-1",
        }

    def hold(self, allowance=0):
        self._allowance = allowance
        self.stalled.clear()
        self._open.clear()

    def release(self):
        self._open.set()

    def close(self):
        self.release()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._server.port))
                for ends in ((client, server, True), (server, client, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target, is_upload):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                if not is_upload:
                    self.bytes_read += len(data)
                elif not self._open.is_set():
                    self._allowance -= len(data)
                    if self._allowance < 0:
                        self.stalled.set()
                        self._open.wait()
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
