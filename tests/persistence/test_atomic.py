import os

import pytest

from jaxrnn.persistence import atomic_path


def listing(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def write_folder(destination, name, **options):
    with atomic_path(destination, **options) as staged:
        staged.mkdir()
        (staged / name).write_text(name)


def test_nothing_shows_until_the_block_ends_and_siblings_move_too(tmp_path):
    with atomic_path(tmp_path / "model.ckpt") as staged:
        staged.with_name("model.ckpt.index").write_text("index")
        staged.write_text("data")
        assert not list(tmp_path.glob("model*"))
    assert listing(tmp_path) == {"model.ckpt": "data", "model.ckpt.index": "index"}
    assert len(list(tmp_path.iterdir())) == 2


def test_an_interruption_keeps_the_old_content(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "file") as staged:
        staged.write_text("new")
        raise KeyboardInterrupt
    assert listing(tmp_path) == {"file": "old"}


def test_a_full_folder_is_replaced_only_on_request(tmp_path):
    write_folder(tmp_path / "model", "old")
    with pytest.raises(FileExistsError, match="not empty"):
        write_folder(tmp_path / "model", "new")
    assert listing(tmp_path) == {"model/old": "old"}
    write_folder(tmp_path / "model", "new", replace_folder=True)
    assert listing(tmp_path) == {"model/new": "new"}


def test_files_and_folders_never_replace_each_other(tmp_path):
    write_folder(tmp_path / "folder", "kept")
    with pytest.raises(IsADirectoryError), atomic_path(tmp_path / "folder") as staged:
        staged.write_text("new")
    with pytest.raises(FileExistsError, match="not a folder"):
        write_folder(tmp_path / "folder" / "kept", "new", replace_folder=True)
    assert listing(tmp_path) == {"folder/kept": "kept"}


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        write_folder(tmp_path / "absent" / "model", "new")


@pytest.mark.skipif(os.name != "posix", reason="needs modes and symbolic links")
def test_modes_and_links_are_those_of_an_ordinary_write(tmp_path):
    ordinary, file, link = tmp_path / "ordinary", tmp_path / "file", tmp_path / "link"
    ordinary.touch()
    with atomic_path(file) as staged:
        staged.touch(mode=0o600)
    assert file.stat().st_mode == ordinary.stat().st_mode
    file.chmod(0o640)
    link.symlink_to(file)
    with atomic_path(link) as staged:
        staged.write_text("new")
    assert link.is_symlink()
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new", 0o640)
