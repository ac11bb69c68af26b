import json
import subprocess
import sys

import pytest


@pytest.mark.long
def test_a_small_run_measures_every_figure_and_leaves_only_its_result(tmp_path):
    result = tmp_path / "speed.json"
    command = [sys.executable, "-m", "benchmarks.speed", "--jobs", "30", "--json", result]
    subprocess.run(command, check=True)
    written = json.loads(result.read_text())
    assert [bool(figure["verdict"]) for figure in written["figures"]] == [True] * 6 + [False] * 2
    assert all(figure["value"] > 0 for figure in written["figures"])
    for without_us in ("floor", "ceiling"):
        assert set(written[without_us]["submissions"]["cpu_ms"]).isdisjoint(("hub", "agent"))
    assert list(tmp_path.iterdir()) == [result]
