"""The tools around the benchmarks: the runner, the drivers' cache, and what reads results files."""

import ast
import re

import pytest

from benchmarks import FAMILIES, compare, drivers, harness, join, report, results, runner, summary
from tests.processes import ROOT


def results_of(cases, **heading):
    """Takes each merge's name and times."""
    listed = [
        {"family": "merging", "name": name, "device": "cuda", "clock": "GPU", "notes": {}, "times": times}
        for name, times in cases.items()
    ]
    return {"date": "", "gpu": "a GPU", "cpu": "a CPU", "threads": 1, "versions": {}, "cases": listed, **heading}


def test_a_faulty_peer_costs_only_its_own_figure():
    tasks = [runner.Task("tests.benchmarks.faulty", name, "cpu", False) for name in ("broken", "faulty peers")]
    records = {}
    runner.run_all(tasks, runner.Options(1, True, True, 300), lambda task, record: records.update({task.name: record}))
    assert "wrong values" in records["broken"]["error"]
    record = records["faulty peers"]
    assert record["times"] == {"keysift": 2.0, "absent": None, "wrong": None, "moody": 3.0}
    assert record["notes"] == {"moody": "fast"}
    assert list(record["absent"]) == ["absent"] and list(record["failed"]) == ["wrong", "moody (fatal)"]


def test_benchmarks_import_only_public_names():
    for path in (ROOT / "benchmarks").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for module in [alias.name for alias in node.names] + [getattr(node, "module", None) or ""]:
                    assert not re.match(r"keysift\.(?!(jax|nn|distributed)$)", module), path


def test_every_job_has_cases_and_every_family_a_table():
    names = [(family, case.device, case.name) for family in FAMILIES for case in runner.cases_of(family)]
    assert len(set(names)) == len(names)
    for device, rows in summary.JOBS.items():
        for label, family, pattern in rows:
            assert any(case[:2] == (family, device) and re.fullmatch(pattern, case[2]) for case in names), label
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    assert {match[2] for match in report.TABLE.finditer(page)} >= set(FAMILIES)


def test_a_driver_is_named_by_its_headers_and_not_by_their_folder(tmp_path, monkeypatch):
    driver, names = drivers.Driver("plain.cu", headers=("PEER_INCLUDE", "peer.h")), []
    with pytest.raises(harness.Absent, match="PEER_INCLUDE"):
        driver.path(90)
    for folder, text in ("here", "1"), ("there", "1"), ("newer", "2"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "peer.h").write_text(text)
        monkeypatch.setenv("PEER_INCLUDE", str(tmp_path / folder))
        names.append(driver.path(90))
    assert names[0] == names[1] != names[2] != driver.path(80)


def test_the_report_sets_each_case_against_its_fastest_peer(tmp_path):
    measured = results_of(
        {
            "merge a, keys only": {"keysift": 10, "CUB": 180, "other": 190, "absent": None, "limit": 1},
            "merge b, keys only": {"keysift": 10, "CUB": 70, "other": 5},
            "merge c, int32 index": {"keysift": 10, "CUB": 40},
        }
    )
    measured["cases"][2]["failed"] = ["RAFT"]
    results.write(tmp_path / "results.json", measured)
    other = results_of({"merge, one thread": {"keysift": 10, "NumPy": 20}}, gpu=None)
    other["cases"][0]["device"] = "cpu"
    results.write(tmp_path / "results_cpu.json", other)
    page = tmp_path / "performance.md"
    page.write_text("".join(f"<!-- table: {name} -->\nold\n<!-- end -->\n" for name in ("overview", "machine")))
    report.main(["--results", str(tmp_path), "--docs", str(tmp_path)])
    text = page.read_text(encoding="utf-8")
    assert "| merge with an index | **4.0×** | merge, keys only | **3.0×** (0.50 to 18×) |" in text
    assert "Failed, and so not counted: RAFT, in 1 case." in text and "old" not in text
    assert "| CPU, one thread: merge | **2.0×** |" in text and "CPU cases: no GPU" in text and "GPU cases: " in text
    assert "3.0×  CUB, other" in (tmp_path / "speed.svg").read_text(encoding="utf-8")


def test_compare_lists_what_got_slower_or_went_missing(tmp_path, capsys):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    results.write(old, results_of({name: {"keysift": 100} for name in ("steady", "slowed", "dropped")}))
    results.write(new, results_of({"steady": {"keysift": 104}, "slowed": {"keysift": 106}}))
    assert compare.main([str(old), str(new)]) == 1
    printed = capsys.readouterr().out
    assert "+6%  merging [cuda] slowed" in printed and "dropped" in printed and "steady" not in printed
    assert compare.main([str(old), str(old)]) == 0
    results.write(new, results_of({}, **{"check only": True}))
    with pytest.raises(SystemExit, match="--check"):
        compare.main([str(old), str(new)])


def test_join_keeps_the_later_time_and_refuses_another_machine():
    first, second = results_of({"a": {"keysift": 1}, "b": {"keysift": 2}}), results_of({"b": {"keysift": 3}})
    assert [case["times"]["keysift"] for case in join.join([first, second])["cases"]] == [1, 3]
    with pytest.raises(SystemExit, match="another GPU"):
        join.join([first, results_of({}, gpu="another GPU")])
