import os
import subprocess
import sys

PROGRAM = """
import scanner.storage.gcs
from gcsfs.telemetry.manager import default_usage_tracker
print(default_usage_tracker.is_enabled())
"""


def test_gcs_telemetry_is_disabled_by_default():
    """The program creates no client, so it sends no request even if the test fails."""
    opt_outs = ("GCSFS_NO_TELEMETRY", "DO_NOT_TRACK")
    environment = {name: value for name, value in os.environ.items() if name not in opt_outs}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    assert output.strip() == "False"
