import json
import os
import subprocess
import sys
from pathlib import Path

KILL_COUNT = 20


def test_killed_and_concurrent_processes_give_the_uninterrupted_adapters(tmp_path, miniature):
    # A forked process can use neither its parent's GPU context nor its thread pool.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    script = Path(__file__).with_name("crash_scenarios.py")
    command = [sys.executable, script, tmp_path, str(KILL_COUNT)]
    subprocess.run(command, env=environment, check=True, timeout=900)
    results = json.loads((tmp_path / "results.json").read_text())
    expected = results["uninterrupted"]
    assert expected["succeeded"]
    assert [Path(name).suffix for name in expected["checksums"]] == [".safetensors"] * 2
    assert results["killed"] == [expected] * KILL_COUNT
    assert results["concurrent"] == expected
