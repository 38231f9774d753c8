import pytest
from filelock import FileLock
from forked import two_ranks
from helpers import QUICK, finish

ENDINGS = """
import sys, weakref
from contextlib import suppress
import torch.distributed as dist
from runtime.parallel import RANK, gather, use_device

used, kept, all_gather = [], [], dist.all_gather
def spy(tensors, tensor, group=None):
    used.append(weakref.ref(group or dist.group.WORLD))
    return all_gather(tensors, tensor, group)
dist.distributed_c10d.all_gather = spy

with suppress(SystemExit), use_device("cpu"):
    kept.append(dist.group.WORLD)  # as torch.distributed.nn does, once transformers imports it
    assert gather(RANK) == [0, 1]
    if sys.argv[1] == "stopped":
        sys.exit(143)
assert used and all(group() is None for group in used)
"""


@pytest.mark.parametrize("ending", ["finished", "stopped"])
def test_the_group_that_gathers_is_gone_before_python_exits(tmp_path, ending):
    # If it is not, a process now and then aborts as it exits, and torchrun kills the others.
    (tmp_path / "endings.py").write_text(ENDINGS)
    list(map(finish, two_ranks(tmp_path / "endings.py", ending)))


def test_a_refusal_that_only_the_main_process_sees_is_no_crash_in_the_other(scenes, tmp_path):
    with FileLock(tmp_path / "run/.lock"):
        jobs = two_ranks("train.py", *QUICK, "--data", scenes, "--out", tmp_path / "run")
        main, other = (job.communicate()[1] for job in jobs)
    assert all(job.returncode for job in jobs) and "another job is writing this run" in main
    assert "another process of this job has stopped" in other and "RuntimeError" not in other
