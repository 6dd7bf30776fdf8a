"""A real S3 server on loopback, and a relay in front of it that can fail, or stop a job in mid-upload."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

KEY, SECRET, BUCKET = "dummy", "dummy-secret", "bucket"

_PORTS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def environment_for(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def require_server():
    pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("needs weed on PATH: micromamba install -c conda-forge seaweedfs")


@contextmanager
def serving(folder):
    """Gives the port, and a client of the test's own."""
    require_server()
    import s3fs

    ports = free_ports(len(_PORTS))
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    users = {"identities": [{"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}]}
    (folder / "users.json").write_text(json.dumps(users))
    command = ["weed", "server", "-s3", "-dir=.", "-s3.config=users.json", "-master.telemetry=false"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    command += ["-master.raftHashicorp", "-master.electionTimeout=1s", "-master.volumeSizeLimitMB=1024"]
    command += ["-volume.max=100", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"{flag}={port}" for flag, port in zip(_PORTS, ports, strict=True)]
    with (folder / "log.txt").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        port, deadline = ports[_PORTS.index("-s3.port")], time.monotonic() + 120
        while not _is_listening(port):
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log.txt").read_text()
            time.sleep(0.1)
        client = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=f"http://127.0.0.1:{port}", use_listings_cache=False
        )
        client.mkdir(BUCKET)
        client.pipe_file(f"{BUCKET}/ready", b"x" * 10_000)
        yield port, client
    finally:
        server.kill()
        server.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Relay:
    """`on_request(line)` sees each piece that a client sends, before it goes on. False drops the connection."""

    def __init__(self, target):
        self.on_request = lambda line: True
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.environment = environment_for(self._listener.getsockname()[1])
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._target))
                for ends in ((client, server, True), (server, client, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, is_request):
        line = ""
        with suppress(OSError), source:
            while piece := source.recv(2**18):
                if piece.startswith((b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")):
                    line = piece.partition(b"\r")[0].decode()
                if is_request and self.on_request(line) is False:
                    break
                sink.sendall(piece)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
