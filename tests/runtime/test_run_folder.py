"""No kill, mistake or second job costs a run any work."""

import os
import shutil
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from forked import Forked
from helpers import QUICK, call, finish, refusal, save_florence, small_florence, steps_of, train, weights_of

import cpa
import demo
import train as train_script
from config import TINY, Config
from model import CrossVL
from runtime import monitor, run_folder
from runtime.run_folder import Run


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def stop_at(monkeypatch):
    """stop_at(n, action) calls action() once, just before step n."""

    def arrange(number, action=lambda: signal.raise_signal(signal.SIGTERM)):
        real, pending = train_script.train_step, [action]

        def step(net, step, *rest):
            if step.number + 1 == number and pending:
                pending.pop()()
            return real(net, step, *rest)

        monkeypatch.setattr(train_script, "train_step", step)

    return arrange


def test_a_finished_run_is_shown_again_but_never_as_new_or_as_another(scenes, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    before = snapshot(run)
    assert "selected epoch" in train(scenes, run, "--epochs", 4, "--batch-size", 2, "--accumulation", 2, "--workers", 1)
    assert "epochs was 4 and is now 5" in refusal(train, scenes, run, "--epochs", 5)
    assert "global_batch was 4" in refusal(train, scenes, run, "--epochs", 4, "--batch-size", 8)
    demo.write_scenes(tmp_path / "other", (9, 3, 2))
    assert "the test aerial data differs" in refusal(train, tmp_path / "other", run, "--epochs", 4)
    with FileLock(run / ".lock"):
        assert "another job" in refusal(train, scenes, run, "--epochs", 4)
    assert "not a run's" in refusal(train, scenes, tmp_path / "other")
    assert snapshot(run) == before


def test_a_finished_run_prints_its_result_whatever_code_made_it(scenes, finished_run, tmp_path, monkeypatch, capsys):
    run = shutil.copytree(finished_run, tmp_path / "run")
    before, printed = snapshot(run), train(scenes, run, "--epochs", 4)
    assert "other code" not in capsys.readouterr().err
    monkeypatch.setattr(run_folder, "CODE_HASH", "edited")
    assert train(scenes, run, "--epochs", 4) == printed and snapshot(run) == before
    assert "other code made it" in capsys.readouterr().err


def test_a_stopped_run_resumes_with_new_code_and_another_split(scenes, finished_run, tmp_path, stop_at, monkeypatch):
    stop_at(7)
    with pytest.raises(SystemExit, match="143"):
        train(scenes, tmp_path, "--epochs", 4)
    monkeypatch.setattr(run_folder, "CODE_HASH", "edited")
    train(scenes, tmp_path, "--epochs", 4, "--batch-size", 2, "--accumulation", 2)
    log = steps_of(tmp_path)
    assert Run(tmp_path).config()["code_hash"] == Run(finished_run).config()["code_hash"] + "+edited"
    assert [line["step"] for line in log if "step" in line] == list(range(1, 21))
    assert log[:8] == steps_of(finished_run)[:8]


def test_other_weights_under_one_name_are_another_run(scenes, tmp_path):
    flags = ["--model", tmp_path / "model", "--image-size", 32, "--epochs", 0]
    save_florence(tmp_path / "model", *small_florence(seed=1))
    train(scenes, tmp_path / "run", *flags)
    save_florence(tmp_path / "model", *small_florence(seed=2))
    assert "weights differ" in refusal(train, scenes, tmp_path / "run", *flags)


def test_a_damaged_run_is_named_or_mended(scenes, tmp_path, stop_at):
    stop_at(3)
    with pytest.raises(SystemExit):
        train(scenes, tmp_path, "--epochs", 1)
    state = (tmp_path / "state.pt").read_bytes()
    (tmp_path / "state.pt").write_bytes(state[:5000])
    assert "state.pt: it cannot be read" in refusal(train, scenes, tmp_path, "--epochs", 1)
    (tmp_path / "state.pt").write_bytes(state)
    (tmp_path / "log.jsonl").unlink()
    train(scenes, tmp_path, "--epochs", 1)
    assert [line.get("step") for line in steps_of(tmp_path)] == [4, 5, None]


def test_a_stopped_run_takes_a_new_loss_but_not_new_layers(scenes, tmp_path, stop_at, monkeypatch):
    stop_at(3)
    with pytest.raises(SystemExit):
        train(scenes, tmp_path, "--epochs", 1)
    with monkeypatch.context() as edited:
        edited.setitem(cpa.PATHWAYS, "more", cpa.DensePathway)
        assert "layers have changed" in refusal(train, scenes, tmp_path, "--epochs", 1)
    real = cpa.align
    monkeypatch.setattr(cpa, "align", lambda *a, **k: (out := real(*a, **k)) | {"mine": out["align"] * 0 + 2})
    monkeypatch.setattr(Config, "loss_weights", {"detection": 1, "mine": 3})
    train(scenes, tmp_path, "--epochs", 1)
    line = steps_of(tmp_path)[-2]
    assert line["mine"] == 2 and line["loss"] == pytest.approx(line["detection"] + 6)


def fail(error):
    def action(*_):
        raise error

    return action


@pytest.mark.parametrize("trouble", ["disk", "memory", "cpu memory", "nan"])
def test_trouble_ends_in_one_line_and_spares_the_last_state(
    scenes, finished_run, tmp_path, stop_at, monkeypatch, trouble
):
    monkeypatch.setattr(monitor, "PATIENCE", 2)
    real = CrossVL.token_losses

    def fill_the_disk():
        run_folder.WRITER.submit(int).result()  # once the last state is written
        monkeypatch.setattr(torch, "save", fail(OSError(28, "No space left on device")))

    actions = {
        "disk": fill_the_disk,
        "memory": fail(torch.OutOfMemoryError("CUDA out of memory.")),
        "cpu memory": lambda: torch.empty(2**50),
        "nan": lambda: monkeypatch.setattr(CrossVL, "token_losses", lambda *args: real(*args) * torch.nan),
    }
    stop_at(7, actions[trouble])
    advice = {"disk": "free some space", "nan": "lower --lr"}.get(trouble, "halve --batch-size")
    assert advice in refusal(train, scenes, tmp_path, "--epochs", 4, "--save-minutes", 0)
    assert torch.load(tmp_path / "state.pt", weights_only=True)["step"] == 6 and not list(tmp_path.glob(".*partial"))
    monkeypatch.undo()
    train(scenes, tmp_path, "--epochs", 4)
    torch.testing.assert_close(weights_of(tmp_path, 4), weights_of(finished_run, 4), atol=0, rtol=0)
    assert steps_of(tmp_path) == steps_of(finished_run)


def test_training_goes_on_while_the_state_is_written_and_does_not_change_it(tmp_path, monkeypatch):
    net, run, may_write, real = torch.nn.Linear(2, 2), Run(tmp_path), threading.Event(), torch.save
    monkeypatch.setattr(torch, "save", lambda *args: (may_write.wait(60), real(*args)))
    saved = net.weight.detach().clone()
    run.save_state(1, {"net": net})
    net.weight.data += 1
    assert not run.state_file.exists()
    may_write.set()
    run.wait_for_save()
    assert torch.equal(torch.load(run.state_file, weights_only=True)["net"]["weight"], saved)


def test_a_log_that_lags_as_on_a_gpu_is_the_same_log(scenes, finished_run, tmp_path, stop_at, monkeypatch):
    real = monitor.Monitor.__init__
    monkeypatch.setattr(
        monitor.Monitor, "__init__", lambda self, *args: (real(self, *args), setattr(self, "lag", 2))[0]
    )
    stop_at(4, lambda: (written.extend(steps_of(tmp_path)), signal.raise_signal(signal.SIGTERM)))
    written = []
    with pytest.raises(SystemExit, match="143"):
        train(scenes, tmp_path, "--epochs", 4)
    train(scenes, tmp_path, "--epochs", 4)
    assert len(written) == 1 and steps_of(tmp_path) == steps_of(finished_run)


def test_disk_space_is_checked_at_the_start(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "free_bytes", lambda _: 1000)
    assert "free some space" in refusal(train, scenes, tmp_path)
    assert not (tmp_path / "log.jsonl").exists()


# Runs train.py, and kills it for real just after the given call of the given function.
KILLER = """
import os, signal, sys, pathlib, torch, transformers, train
from runtime import run_folder
owner, name, left = eval(sys.argv.pop(1))
real = getattr(owner, name)
def wrapped(*args, **kwargs):
    global left
    result, left = real(*args, **kwargs), left - 1
    if owner is torch and not left:
        args[1].truncate(1000)  # the middle of a save
    if not left:
        os.kill(os.getpid(), signal.SIGKILL)
    return result
setattr(owner, name, wrapped)
train.main()
"""


@pytest.mark.skipif(os.name == "nt", reason="it sends Unix's signals")
def test_real_kills_at_many_points_change_nothing(scenes, tmp_path):
    save_florence(tmp_path / "model", *small_florence(dropout=0.1))
    flags = [*QUICK, "--data", scenes, "--model", tmp_path / "model", "--image-size", 32, "--epochs", 8, "--lr", 1e-3]
    flags += ["--accumulation", 2, "--batch-size", 2, "--out"]
    whole = Forked("train.py", *flags, tmp_path / "whole")
    flags += [tmp_path / "killed"]

    (tmp_path / "killer.py").write_text(KILLER)

    def killed_at(point, minutes=0):
        process = Forked(tmp_path / "killer.py", point, *flags, "--save-minutes", minutes)
        assert process.communicate() and process.returncode == -signal.SIGKILL, point

    killed_at("run_folder, 'write_json', 1")  # before the first step
    killed_at("run_folder.Run, 'log', 4")  # a step is logged, but not saved
    killed_at("torch, 'save', 2")
    killed_at("run_folder.Run, 'log', 8", minutes=5)  # many steps past the last save
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):  # from outside, wherever it happens to be
        log = tmp_path / "killed/log.jsonl"
        process, stamp = Forked("train.py", *flags), log.stat().st_mtime_ns
        while process.poll() is None and log.stat().st_mtime_ns == stamp:
            time.sleep(0.002)
        size = log.stat().st_size
        while process.poll() is None and log.stat().st_size <= size:
            time.sleep(0.002)
        process.send_signal(number)
        errors = process.communicate()[1]
        assert number == signal.SIGKILL or (process.returncode == 128 + number and "stopped and saved" in errors)
    killed_at("transformers.PreTrainedModel, 'save_pretrained', 1")  # half a checkpoint
    killed_at("sys.modules['model'].CrossVL, 'save', 2")  # a checkpoint ahead of the state
    killed_at("sys.modules['evaluate'], 'write_json', 3")  # in the middle of selection
    printed = finish(Forked("train.py", *flags))

    assert printed.replace("killed", "whole") == finish(whole)
    torch.testing.assert_close(weights_of(tmp_path / "killed", 8), weights_of(tmp_path / "whole", 8), atol=0, rtol=0)
    assert steps_of(tmp_path / "killed") == steps_of(tmp_path / "whole")  # with the loss scale, and each step once


def test_starting_over_deletes_only_the_runs_own_checkpoints(scenes, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    mine = shutil.copytree(run / "epoch-04", run / "epoch-best")
    before = snapshot(mine)
    (run / "result.json").unlink()
    train(scenes, run, "--epochs", 4)
    assert before and snapshot(mine) == before


def test_a_finished_run_is_shown_after_an_edit_to_a_default(scenes, finished_run, tmp_path, monkeypatch):
    run = shutil.copytree(finished_run, tmp_path / "run")
    monkeypatch.setitem(TINY, "lr", 0.5)
    monkeypatch.setattr(run_folder, "CODE_HASH", "edited")
    assert "selected epoch" in train(scenes, run, "--epochs", 4)
    assert "lr was 0.002" in refusal(train, scenes, run, "--epochs", 4, "--lr", 0.5)


def test_starting_over_spares_what_the_user_put_into_a_checkpoint(scenes, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    mine = [run / "epoch-04/notes.txt", run / "epoch-04/scores/test-mine.json"]
    for file in mine:
        file.write_text("mine")
    (run / "epoch-04/scores/val-aerial.json").write_text('{"stale": 1}')
    (run / "result.json").unlink()
    train(scenes, run, "--epochs", 4)
    assert [file.read_text() for file in mine] == ["mine"] * 2 and Run(run).result() == Run(finished_run).result()


def test_a_log_cut_in_a_line_is_read_and_resumed(scenes, tmp_path, stop_at):
    stop_at(3)
    with pytest.raises(SystemExit):
        train(scenes, tmp_path, "--epochs", 1)
    (tmp_path / "log.jsonl").write_bytes((tmp_path / "log.jsonl").read_bytes()[:-25])
    assert len(steps_of(tmp_path)) == 2
    train(scenes, tmp_path, "--epochs", 1)
    assert [line.get("step") for line in steps_of(tmp_path)] == [1, 2, 4, 5, None]


@pytest.mark.parametrize("flags", [[], ["--no-cache", "--workers", 2]])
def test_a_damaged_test_image_is_named_first_and_may_be_replaced_later(scenes, tmp_path, stop_at, flags):
    data, flags = shutil.copytree(scenes, tmp_path / "data"), ["--epochs", 1, *flags]
    image = data / "test/ground/test_00001.png"
    whole = image.read_bytes()
    image.write_bytes(whole[:200] + bytes(50) + whole[250:])
    assert "test_00001.png" in refusal(train, data, tmp_path / "run", *flags) and not steps_of(tmp_path / "run")
    image.write_bytes(whole)
    stop_at(3)
    with pytest.raises(SystemExit, match="143"):
        train(data, tmp_path / "run", *flags)
    shutil.copy(data / "test/ground/test_00000.png", image)
    assert "test gap" in train(data, tmp_path / "run", *flags)


def test_skipped_steps_are_counted_at_the_end(scenes, tmp_path, monkeypatch):
    real = train_script.weighted_loss
    factors = iter([1, torch.inf, torch.inf, 1, 1])
    monkeypatch.setattr(train_script, "weighted_loss", lambda *args: (real(*args)[0] * next(factors), real(*args)[1]))
    assert "2 of 5 steps were skipped" in train(scenes, tmp_path, "--epochs", 1)


def in_default_folder(scenes, *flags):
    """The folder that the last line names."""
    last_line = call("train", *QUICK, "--data", scenes, "--epochs", 1, *flags).splitlines()[-1]
    return Path(last_line.split()[1])


@pytest.mark.parametrize("finished", [True, False])
def test_the_same_command_after_an_edit_trains_anew_beside_the_old_run(
    scenes, tmp_path, monkeypatch, stop_at, finished
):
    monkeypatch.chdir(tmp_path)
    if not finished:
        stop_at(2)
    with suppress(SystemExit):
        in_default_folder(scenes)
    (first,) = Path("runs").iterdir()
    before, original = snapshot(first), run_folder.CODE_HASH

    monkeypatch.setattr(run_folder, "CODE_HASH", "0123abcd")
    second = in_default_folder(scenes)
    assert second.name == f"{first.name}-code=0123abcd" and Run(second).config()["code_hash"] == "0123abcd"
    assert len(steps_of(second)) == 6 and snapshot(first) == before
    after = snapshot(second)
    assert in_default_folder(scenes) == second and snapshot(second) == after

    monkeypatch.setattr(run_folder, "CODE_HASH", original)  # the edit is undone
    assert in_default_folder(scenes) == first
    call("report", "runs")
    assert "| both | both (code=0123abcd) |" in Path("runs/report.md").read_text("utf-8")


def test_a_tagged_run_keeps_its_folder_after_an_edit(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = in_default_folder(scenes, "--tag", "mine")
    before = snapshot(Path("runs"))
    monkeypatch.setattr(run_folder, "CODE_HASH", "0123abcd")
    assert in_default_folder(scenes, "--tag", "mine") == folder and snapshot(Path("runs")) == before


def test_a_lock_that_is_held_is_named(scenes, tmp_path):
    with Run(tmp_path).locked():
        assert f"delete {tmp_path / '.lock'}" in refusal(train, scenes, tmp_path)
