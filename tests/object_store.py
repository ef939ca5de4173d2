"""A real S3 server on 127.0.0.1: SeaweedFS, from conda-forge."""

import contextlib
import json
import os
import socket
import subprocess
import time
from unittest import mock

KEY, SECRET, BUCKET = "made-up-key", "made-up-secret", "runs"


@contextlib.contextmanager
def serving(weed, folder):
    """Within the block, the environment points every S3 client at the server, which has one empty bucket."""
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with contextlib.ExitStack() as stack:
        probes = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))) for name in names}
        ports = {name: probe.getsockname()[1] for name, probe in probes.items()}
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    identity["actions"] = ["Admin", "Read", "List", "Write"]
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "s3.port.iceberg": 0}
    flags |= {"dir": ".", "s3": "true", "s3.config": "s3.json", "master.peers": "none"}
    flags |= {"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock", "volume.minFreeSpace": "0"}
    flags["filer.saveToFilerLimit"] = 2**22  # Its first volumes take seconds to make, and small objects need none.
    address = f"http://127.0.0.1:{ports['s3.port']}"
    others = ("AWS_", "FSSPEC_", "TENSORSTORE_", "WEED_")
    variables = {
        name: x for name, x in os.environ.items() if not (name.startswith(others) or name.lower().endswith("_proxy"))
    }
    variables |= {
        "AWS_ENDPOINT_URL": address,
        "TENSORSTORE_S3_ENDPOINT": address,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": address,
        "AWS_CONFIG_FILE": str(folder / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
    }
    command = [weed, "-logtostderr", "server", *(f"-{name}={x}" for name, x in flags.items())]
    with mock.patch.dict(os.environ, variables, clear=True), (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 120
            while not _listens(ports["s3.port"]):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.1)
            yield address
        finally:
            server.kill()
            server.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
