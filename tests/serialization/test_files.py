import os
import stat
from concurrent.futures import ThreadPoolExecutor

from vkdelegate.serialization.files import atomic_write


def write(path):
    with atomic_write(path) as file:
        file.write(b"new")


def test_a_link_is_followed_and_permissions_are_kept(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write(link)
    assert link.is_symlink() and target.read_bytes() == b"new" and stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_bytes)
        write(pipe)
        assert received.result() == b"new" and pipe.is_fifo()
