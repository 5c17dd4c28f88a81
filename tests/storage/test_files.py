"""Saving is atomic, and a bad file is a `FormatError`."""

import json
import os
import pickle
import stat

import numpy as np
import pytest
import safetensors.numpy

import keysift as ks
from keysift.storage import folders, snapshot
from tests import processes


@pytest.fixture
def saved(tmp_path):
    m = ks.HashMap(8, grow=False)
    m.insert([4, 6], [40.0, 60.0])
    ks.save(m, tmp_path / "saved")
    return tmp_path / "saved"


def assert_intact(path):
    assert ks.load(path).get([4, 6]).tolist() == [40, 60]


def test_every_truncation_and_flipped_byte_is_noticed(saved):
    whole = saved.read_bytes()
    for position in range(len(whole)):
        for damaged in (whole[:position], whole[:position] + bytes([whole[position] ^ 0x41]) + whole[position + 1 :]):
            saved.write_bytes(damaged)
            with pytest.raises(ks.FormatError):
                ks.load(saved)


def test_foreign_files(tmp_path):
    safetensors.numpy.save_file({"weight": np.ones(3)}, tmp_path / "model")
    (tmp_path / "text").write_text("key,value\n1,2\n")
    for name, message in [("model", "not one that keysift saved"), ("text", "not a safetensors file")]:
        with pytest.raises(ks.FormatError, match=message):
            ks.load(tmp_path / name)
    with pytest.raises(FileNotFoundError):
        ks.load(tmp_path / "absent")
    with pytest.raises(TypeError, match="container"):
        ks.save({1: 2}, tmp_path / "dict")
    with pytest.raises(FileNotFoundError, match="no folder"):
        ks.save(ks.Indexer(), tmp_path / "absent" / "saved")


@pytest.mark.parametrize(
    ("header", "settings", "contents", "message"),
    [
        ({"version": 99}, {}, {}, "version 99.*upgrade"),
        ({"container": "Popen"}, {}, {}, "Popen"),
        ({"library": "os"}, {}, {}, "library"),
        ({"settings": {}}, {}, {}, "missing"),
        ({}, {"capacity": 10**15}, {}, "capacity"),
        ({}, {"capacity": 1}, {}, "capacity"),
        ({}, {"capacity": -1}, {}, "capacity"),
        ({}, {"key_dtype": {"dtype": "object"}}, {}, "objects"),
        ({}, {"key_shape": [10**12]}, {}, "damaged"),
        ({}, {}, {"keys": np.array([4, 4])}, "distinct"),
        ({}, {}, {"keys": np.array([4, 5, 6])}, "3 saved keys but 2 values"),
        ({}, {}, {"keys": np.array([4.5, 6])}, "keys"),
    ],
)
def test_inconsistent_files_with_a_right_checksum(saved, header, settings, contents, message):
    sound = snapshot.take(ks.load(saved))
    changed = {**sound.header, "settings": {**sound.header["settings"], **settings}, **header}
    tensors, metadata = snapshot.to_tensors(snapshot.Snapshot(changed, {**sound.contents, **contents}))
    safetensors.numpy.save_file(tensors, saved, metadata)
    with pytest.raises(ks.FormatError, match=message):
        ks.load(saved)


def test_other_tools_can_read_the_contents(saved):
    with safetensors.safe_open(saved, "numpy") as file:
        assert json.loads(file.metadata()["keysift"])["version"] == 1
        assert (file.get_tensor("keys").tolist(), file.get_tensor("values").tolist()) == ([4, 6], [40, 60])


@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "killed"])
def test_a_failed_save_leaves_the_previous_file(saved, action):
    code = f"""if True:
        import resource, signal, numpy, keysift as ks
        ix = ks.Indexer()
        ix.insert(numpy.arange(100_000))
        signal.signal(signal.SIGXFSZ, signal.{action})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
        ks.save(ix, {str(saved)!r})
        """
    process = processes.start("-c", code)
    errors = process.communicate()[1]
    if action == "SIG_IGN":
        assert "OSError" in errors and os.listdir(saved.parent) == ["saved"]
    else:
        assert process.returncode < 0
    assert_intact(saved)


def test_saving_keeps_links_and_permissions(saved):
    link = saved.with_name("link")
    link.symlink_to(saved)
    saved.chmod(0o640)
    ks.save(ks.load(link), link)
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o640
    assert_intact(saved)


@pytest.mark.parametrize("name", ["x" * 255, "語" * 82, "🔑" * 63], ids=["letters", "3 bytes each", "4 bytes each"])
def test_the_longest_names(saved, name):
    ks.save(ks.load(saved), saved.with_name(name))
    assert_intact(saved.with_name(name))


def test_what_is_no_file_is_refused_and_left_alone(saved):
    m, folder = ks.load(saved), saved.parent
    os.mkfifo(folder / "pipe")
    (folder / "to_pipe").symlink_to("pipe")
    (folder / "loop").symlink_to("loop")
    for name in ("new/", "new/.", "../" + folder.name):
        with pytest.raises(IsADirectoryError, match="must name a file"):
            ks.save(m, f"{folder}/{name}")
    for name, message in [("pipe", "is a pipe"), ("to_pipe", "is a pipe"), ("loop", "symbolic links")]:
        for call in (ks.load, lambda path: ks.save(m, path)):
            with pytest.raises(OSError, match=message):
                call(folder / name)
    assert sorted(os.listdir(folder)) == ["loop", "pipe", "saved", "to_pipe"] and (folder / "pipe").is_fifo()


def test_a_link_may_name_what_does_not_exist_yet(saved):
    m, link = ks.load(saved), saved.with_name("link")
    link.symlink_to("later")
    ks.save(m, link)
    assert_intact(saved.with_name("later"))
    saved.with_name("later").unlink()
    ((piece, _),) = folders.write_pieces(link, "0" * 12 + "-0", m)
    assert os.listdir(saved.with_name("later")) == [piece]


def test_old_pieces_stay_until_the_new_manifest_is_on_disk(saved, monkeypatch):
    m, folder, synced = ks.load(saved), saved.with_name("shards"), []
    old, new = (folders.write_pieces(folder, digit * 12 + "-0", m) for digit in "01")

    def note(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            synced.append(set(os.listdir(descriptor)))

    monkeypatch.setattr(os, "fsync", note)
    folders.commit(folder, folders.Manifest("HashMap", {}, False, new))
    assert synced == [{old[0][0], new[0][0], "keysift.json"}]
    assert set(os.listdir(folder)) == {new[0][0], "keysift.json"}


def test_every_flipped_byte_of_a_pickles_arguments_is_noticed(saved):
    m = ks.load(saved)
    whole = pickle.dumps(m)
    for argument in m.__reduce__()[1]:
        part = argument.encode() if isinstance(argument, str) else argument
        for position in range(start := whole.rindex(part), start + len(part)):
            with pytest.raises(ks.FormatError):
                pickle.loads(whole[:position] + bytes([whole[position] ^ 0x41]) + whole[position + 1 :])


def test_a_pickle_with_damaged_tensors():
    torch = pytest.importorskip("torch")
    ix = ks.Indexer()
    ix.insert(torch.tensor([4, 6]))
    rebuild, (header, contents) = ix.__reduce__()
    damaged = [(header, other) for other in ({}, None, {"keys": 4}, {"kays": contents["keys"]})]
    damaged += [(other, contents) for other in (header[:-1], 7, header.replace('"torch"', "null"))]
    for arguments in damaged:
        with pytest.raises(ks.FormatError):
            rebuild(*arguments)
