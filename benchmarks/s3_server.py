"""A real S3 server for tests and benchmarks: SeaweedFS, on loopback, with authentication."""

import json
import secrets
import subprocess
from contextlib import suppress
from pathlib import Path

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from benchmarks.loopback import HOST, reserve_port
from benchmarks.monitoring import wait_until
from scanner.storage.location import Location

BUCKET = "tests"
SERVICES = ("s3", "master", "volume", "filer")


class S3Server:
    """An S3 gateway that can be stopped and restarted to simulate an outage.

    The objects are in a second process, which keeps running, because it accepts no writes for
    15 s after it starts.

    Args:
        weed_path: The path of SeaweedFS's executable.
        directory: An empty directory for the data and the log.
    """

    def __init__(self, weed_path: str, directory: Path) -> None:
        self.access_key = f"KEY{secrets.token_hex(8).upper()}"
        self.secret_key = f"s/{secrets.token_hex(16)}"
        self._weed_path, self._directory = weed_path, directory
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        port_names = [f"{service}.port{suffix}" for service in SERVICES for suffix in ("", ".grpc")]
        self._reserved_sockets = {name: reserve_port() for name in port_names}
        self.ports = {
            name: reserved_socket.getsockname()[1]
            for name, reserved_socket in self._reserved_sockets.items()
        }
        self.endpoint = f"http://{HOST}:{self.ports['s3.port']}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
        }
        self.client = botocore.session.Session().create_client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            config=Config(retries={"total_max_attempts": 1}),
        )

    def launch(self) -> None:
        """Start both processes and create BUCKET."""
        credentials = [{"accessKey": self.access_key, "secretKey": self.secret_key}]
        user = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
        (self._directory / "users.json").write_text(json.dumps({"identities": [user]}))
        self._start_process(
            "server",
            [name for name in self.ports if not name.startswith("s3.")],
            *("-dir=.", f"-ip={HOST}", "-filer", "-filer.localSocket=filer.sock"),
            *("-master.peers=none", "-master.telemetry=false", "-volume.minFreeSpace=0"),
        )
        self.start()
        self.client.create_bucket(Bucket=BUCKET)

    def start(self) -> None:
        """Start the gateway if it is stopped, and wait until it responds."""
        if "s3" not in self.processes:
            self._start_process(
                "s3",
                ["s3.port", "s3.port.grpc"],
                f"-filer={HOST}:{self.ports['filer.port']}.{self.ports['filer.port.grpc']}",
                *("-config=users.json", "-localSocket=s3.sock", "-port.iceberg=0", "-iam=false"),
            )
            wait_until(self._is_responding)

    def stop(self) -> None:
        """Kill the gateway. Its port stays reserved, and refuses connections."""
        self._kill_process("s3")
        self._reserved_sockets["s3.port"] = reserve_port(self.ports["s3.port"])

    def close(self) -> None:
        """Kill both processes and release their ports and sockets."""
        for role in list(self.processes):
            self._kill_process(role)
        for reserved_socket in self._reserved_sockets.values():
            reserved_socket.close()
        for service in SERVICES:  # SeaweedFS has no option for these paths
            port = self.ports[f"{service}.port.grpc"]
            Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock").unlink(missing_ok=True)

    def upload(self, directory: Path, location: Location) -> Location:
        """Copy `directory` to `location`, which is returned, bypassing the client under test."""
        prefix = location.url.removeprefix(f"s3://{BUCKET}/")
        for file in filter(Path.is_file, directory.rglob("*")):
            key = f"{prefix}/{file.relative_to(directory)}"
            self.client.put_object(Bucket=BUCKET, Key=key, Body=file.read_bytes())
        return location

    def _start_process(self, role: str, port_names: list[str], *flags: str) -> None:
        command = [self._weed_path, role, f"-ip.bind={HOST}", *flags]
        for name in port_names:
            self._reserved_sockets[name].close()
            command.append(f"-{name.removeprefix('s3.')}={self.ports[name]}")
        with (self._directory / "log").open("ab") as log:
            # SeaweedFS would read users and settings from the environment and from HOME.
            self.processes[role] = subprocess.Popen(
                command,
                cwd=self._directory,
                env={"HOME": str(self._directory)},
                stdout=log,
                stderr=log,
            )

    def _kill_process(self, role: str) -> None:
        process = self.processes.pop(role)
        process.kill()
        process.wait()

    def _is_responding(self) -> bool:
        for process in self.processes.values():
            assert process.poll() is None, (self._directory / "log").read_text()
        with suppress(BotoCoreError, ClientError):
            self.client.list_buckets()
            return True
        return False
