"""The examples that use several families. Each family's folder tests its own."""

import collections
import itertools
import re
import sys
from pydoc_data.topics import topics

import pytest

from tests import processes

torch = pytest.importorskip("torch")

from examples import gpu_cache, ngram, recommender  # noqa: E402

TEXT = "Café au lait, café noir.\nCafé au LAIT!"


def printed(example, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
    example.main()
    return capsys.readouterr().out.splitlines()


def test_the_demo_counts_as_counter_does(torch_backend):
    words = ngram.split_words(" ".join(topics.values()))
    _, counts, successors, weights = ngram.build_model(torch_backend.array([ngram.word_key(word) for word in words]))
    spelling, expected = list(dict.fromkeys(words)), collections.Counter(itertools.pairwise(words))
    pairs, totals = (array.tolist() for array in counts.items())
    named = [tuple(spelling[word] for word in divmod(pair, len(spelling))) for pair in pairs]
    assert dict(zip(named, totals, strict=True)) == expected
    after_the = [(second, n) for (first, second), n in expected.most_common() if first == "the"]
    the = spelling.index("the")
    assert weights[the].tolist() == [n for _, n in after_the[:8]] and spelling[successors[the, 0]] == after_the[0][0]


def test_the_demo_prints_the_same_on_every_device(torch_backend, monkeypatch, capsys):
    ours, on_cpu, other = (
        printed(ngram, monkeypatch, capsys, "--device", device, "--seed", seed)[-2:]
        for device, seed in [(torch_backend.device, 1), ("cpu", 1), ("cpu", 2)]
    )
    assert ours == on_cpu != other and len(ours[1].split()) == 21


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_demo_reads_common_encodings(monkeypatch, capsys, tmp_path, encoding):
    (tmp_path / "text").write_text(TEXT, encoding)
    summary, sentence = printed(ngram, monkeypatch, capsys, tmp_path / "text", "--device", "cpu")[-2:]
    assert summary == "8 words, 4 distinct; 5 distinct pairs" and sentence.startswith("café ")


@pytest.mark.parametrize(("content", "message"), [(b"word", "two words"), (b"\x89PNG\0", "UTF-8"), (None, "No such")])
def test_the_demo_names_bad_input(monkeypatch, capsys, tmp_path, content, message):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        printed(ngram, monkeypatch, capsys, tmp_path / "text")
    assert message in capsys.readouterr().err


def test_the_recommender_keeps_up_only_with_eviction(torch_backend, monkeypatch, capsys):
    *_, last, served = printed(recommender, monkeypatch, capsys, "--device", torch_backend.device, "--steps", 130)
    _, hits, fixed_hits, accuracy, _, sent = map(float, last.replace("%", "").split())
    assert hits > 90 and fixed_hits < 5 and accuracy > 85 and 0 < sent < 1400
    assert served.startswith("the server holds 1400 ids") and served.endswith("differ by 0")


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_the_cache_loses_no_update(torch_backend, monkeypatch, capsys, evict):
    sizes = "--rows", 5000, "--capacity", 300, "--batch", 200, "--steps", 30
    traffic, _, wrong = printed(
        gpu_cache, monkeypatch, capsys, *sizes, "--evict", evict, "--device", torch_backend.device
    )
    updates, loads, write_backs = map(int, re.findall(r"\d+", traffic.replace(",", "")))
    assert 300 < loads == write_backs + 300 < updates and wrong.endswith(": 0")


def test_sharded_ids_go_on_under_another_number_of_ranks(tmp_path):
    def run(ranks):
        command = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
        script = processes.ROOT / "examples" / "sharded_ids.py"
        process = processes.start(*command, script, tmp_path / "ids", CUDA_VISIBLE_DEVICES="")
        return re.search(r"(\d+) ids before, (\d+) now.*\nid 0 is (\S+),", processes.output_of(process)).groups()

    first, second = run(2), run(1)
    assert first[0] == "0" and first[1] == second[0] and first[2] == second[2]
