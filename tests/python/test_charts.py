import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "bench/python/charts.py"


def draw(tmp_path, text):
    (tmp_path / "in.jsonl").write_text(text)
    command = [sys.executable, SCRIPT, tmp_path / "in.jsonl", tmp_path / "charts"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_charts_show_the_cases_that_have_their_figures(tmp_path):
    figure = {"p50_us": 12.5, "p99_us": 20, "breakdown_us": {"ring": 3.25, "first_byte": 9.25}}
    modes = dict.fromkeys(["back-to-back", "round-trip", "looking-ahead"], figure)
    good = {"case": "1x1", "groups": ["decode"], "kv_bytes": 10**6, "modes": modes, "plain_read": figure}
    cases = [good | {"sdpa": {"p50_us": 43.21}}, good | {"case": "2x2", "sdpa": {"failure": "none"}}]
    assert draw(tmp_path, "\n".join(map(json.dumps, cases))).returncode == 0
    charts = {path.stem: path.read_text() for path in (tmp_path / "charts").iterdir()}
    assert "43.2 µs" in charts["decode"]
    assert "2x2" not in charts["decode"]
    assert "2x2" in charts["looking-ahead"]
    assert "first byte" in charts["breakdown"]


def test_other_files_are_refused_in_one_line(tmp_path):
    for text in "", "a table\n", "[1]\n":
        finished = draw(tmp_path, text)
        assert finished.returncode == 1
        assert finished.stderr.startswith("charts.py: ")
        assert finished.stderr.count("\n") == 1
