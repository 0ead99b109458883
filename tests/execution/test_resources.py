"""The number and size of the workers that a set of nodes gets."""

import json

import pytest
import yaml

from scanner.execution.resources import Capacity, Node, allocate_workers, read_scalable_nodes
from tests.support import REPOSITORY_ROOT


@pytest.mark.parametrize(
    ("nodes", "use_gpu", "worker_count", "row_count", "expected"),
    [
        ([Node(2, 0)], False, None, 10**6, (1, 2)),
        ([Node(64, 0)], False, None, 10**6, (4, 16)),
        ([Node(64, 0)], False, None, 100, (1, 16)),
        ([Node(2, 0)], False, 2, 10, (2, 1)),
        ([Node(2, 0)], False, 3, 10, (3, 0)),
        ([Node(0, 0), Node(8, 0), Node(4, 0)], False, None, 10**6, (3, 4)),
        ([Node(3, 0), Node(3, 0)], False, 3, 10**6, (3, 1)),
        ([Node(4, 0), Node(96, 8), Node(16, 1)], True, None, 10**6, (9, 12)),
    ],
)
def test_allocate_workers(nodes, use_gpu, worker_count, row_count, expected):
    allocation = allocate_workers(
        Capacity(nodes), use_gpu=use_gpu, worker_count=worker_count, row_count=row_count
    )
    assert (allocation.worker_count, allocation.cpus_per_worker) == expected


@pytest.mark.slow
def test_cluster_yaml_is_valid_private_and_scales_up_gpus(tmp_path, monkeypatch):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((REPOSITORY_ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    assert "--dashboard-host=127.0.0.1" in " ".join(config["head_start_ray_commands"])
    assert "0.0.0.0" not in json.dumps(config), "a default of Ray listens on all interfaces"
    assert all((REPOSITORY_ROOT / source).exists() for source in config["file_mounts"].values())
    assert "download ViT-L-14" in " ".join(config["worker_setup_commands"])

    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(config))  # as `ray up` does
    head_only = Capacity([Node(0, 0)], read_scalable_nodes())
    assert head_only.has_gpu
    large_scan = allocate_workers(head_only, use_gpu=True, worker_count=None, row_count=10**8)
    assert (large_scan.worker_count, large_scan.cpus_per_worker) == (8, 16)
    small_scan = allocate_workers(head_only, use_gpu=True, worker_count=None, row_count=5_000)
    assert small_scan.worker_count == 1
