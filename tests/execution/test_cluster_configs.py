"""What shardscan and Ray require of `cluster.yaml` and `rayjob.yaml`."""

import os
import re
import shlex
import subprocess
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from scanner.cli.parser import build_parser
from tests.support import REPOSITORY_ROOT

SETUP_COMMANDS = yaml.safe_load((REPOSITORY_ROOT / "cluster.yaml").read_text())["setup_commands"]
RAY_JOB = yaml.safe_load((REPOSITORY_ROOT / "rayjob.yaml").read_text())
CLUSTER_SPEC = RAY_JOB["spec"]["rayClusterSpec"]


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_venv_command(home_directory):
    """Run the setup command with a stub `pipx`, and return the arguments that it received."""
    (command,) = (command for command in SETUP_COMMANDS if "uv venv" in command)
    write_script(home_directory / "bin/pipx", 'echo "$@"')
    environment = {"HOME": home_directory, "PATH": f"{home_directory}/bin:{os.defpath}"}
    process = subprocess.run(
        ["bash", "-c", command], env=environment, capture_output=True, text=True, check=True
    )
    return process.stdout.split()


def test_every_node_gets_the_same_python_patch_version(tmp_path):
    arguments = run_venv_command(tmp_path)
    version = arguments[arguments.index("--python") + 1]
    minor_version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert re.fullmatch(rf"{re.escape(minor_version)}\.\d+", version)

    write_script(tmp_path / "venv/bin/python", f"echo Python {version}")
    assert not run_venv_command(tmp_path), "a matching environment is kept"
    write_script(tmp_path / "venv/bin/python", f"echo Python {minor_version}.0")
    assert "--clear" in run_venv_command(tmp_path)


def test_both_files_pin_one_supported_ray_version():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"])
    (ray_requirement,) = (requirement for requirement in requirements if requirement.name == "ray")
    (version,) = re.findall(r"ray\[default\]==(\d+\.\d+\.\d+)", " ".join(SETUP_COMMANDS))
    assert version in ray_requirement.specifier
    assert CLUSTER_SPEC["rayVersion"] == version


def test_ray_job_pods_share_an_image_and_require_a_token():
    groups = [CLUSTER_SPEC["headGroupSpec"], *CLUSTER_SPEC["workerGroupSpecs"]]
    (image,) = {group["template"]["spec"]["containers"][0]["image"] for group in groups}
    assert image.partition(":")[2] not in ("", "latest")
    assert CLUSTER_SPEC["authOptions"] == {"mode": "token"}


@pytest.mark.slow
def test_ray_job_requests_every_gpu_that_its_autoscaler_can_add():
    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _derive_autoscaling_config_from_ray_cr,
    )

    # The autoscaler validates the configuration that it derives from the job's RayCluster.
    metadata = RAY_JOB["metadata"] | {"namespace": "default"}
    config = _derive_autoscaling_config_from_ray_cr({"metadata": metadata, "spec": CLUSTER_SPEC})
    head_type = config["available_node_types"].pop(config["head_node_type"])
    (worker_type,) = config["available_node_types"].values()
    assert CLUSTER_SPEC["enableInTreeAutoscaling"]
    assert head_type["resources"]["CPU"] == 0
    assert worker_type["resources"]["CPU"] > worker_type["resources"]["GPU"]

    program, *arguments = shlex.split(RAY_JOB["spec"]["entrypoint"])
    options = build_parser().parse_args(arguments)
    gpu_count = worker_type["max_workers"] * worker_type["resources"]["GPU"]
    assert (program, options.device, options.workers) == ("shardscan", "cuda", gpu_count)
