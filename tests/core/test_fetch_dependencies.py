import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "cmake" / "fetch_dependencies.py"
CRASHES_AT_SHUTDOWN = """
import atexit, os, types

class Gateway:
    async def query(self, *args, **options):
        return [[types.SimpleNamespace(build_number=0)]]

async def install(records, prefix, **options):
    prefix.mkdir()
    atexit.register(os._exit, 139)
"""


def test_a_finished_fetch_outlasts_a_crash_at_shutdown(tmp_path):
    (tmp_path / "rattler.py").write_text(CRASHES_AT_SHUTDOWN)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, SCRIPT, tmp_path / "deps"], env=environment, check=True)
    assert "flatbuffers" in (tmp_path / "deps" / "packages.txt").read_text()
