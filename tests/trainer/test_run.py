import json
import re
import shutil

import jax
import numpy as np
import pytest
from PIL import Image
from trainer.helpers import contents, losses, memconv, metrics, shades, write_folder, write_tiny

from memconv.models import UnreadableError, load
from memconv.models._run_format import Progress, checkpoints, read_record
from train import loop, run_folder
from train.config_files import load_config
from train.data.batches import training_order
from train.planning import plan
from train.run_folder import open_run


def test_what_a_run_leaves(unbroken, tiny):
    lines = metrics(unbroken)
    assert [(line["epoch"], line["step"]) for line in lines] == [(1, 5), (2, 10), (3, 15), (4, 20)]
    assert lines[-1]["train_loss"] < 0.6 * lines[0]["train_loss"]
    assert lines[-1]["test_accuracy"] > 0.6
    record = read_record(unbroken)
    assert (record.format, record.versions["jax"], record.class_names) == (2, jax.__version__, ("dark", "[b]", "é"))
    assert load_config(unbroken / "config.toml") == load_config(tiny)
    assert [path.name for path in checkpoints(unbroken)] == ["18", "20"]
    with Image.open(unbroken / "curves.png") as plot:
        assert plot.format == "PNG"


def test_a_finished_run_shows_its_summary_and_changes_nothing(run, tiny, capsys):
    before = contents(run)
    assert memconv("train", "--out", run, tiny) == 0
    shown = capsys.readouterr().out
    assert f"{metrics(run)[-1]['test_accuracy']:.2%}" in shown
    assert all(word in shown for word in ("of 21", "step time", "compile time", "temporaries"))
    assert contents(run) == before


def test_the_summary_sets_a_similarity_beside_its_twins(tiny, tmp_path, capsys):
    assert memconv("train", tiny, "model.conv=similarity", "train.epochs=1", "--out", tmp_path) == 0
    memory = json.loads((tmp_path / "summary.json").read_text())["memory"]
    assert list(memory) == ["this run (similarity)", "plain formula", "ordinary convolution"]
    assert memory["plain formula"]["temp_bytes"] > memory["ordinary convolution"]["temp_bytes"] > 0
    assert "plain formula" in capsys.readouterr().out


def test_two_devices_that_stream_give_one_device_s_losses(unbroken, tiny, tmp_path):
    assert memconv("train", tiny, "data.resident_mb=0", "--out", tmp_path, "--devices", 2) == 0
    np.testing.assert_allclose(losses(tmp_path), losses(unbroken), atol=1e-4)


def test_a_run_resumes_within_an_epoch_after_its_data_have_moved(run, unbroken, tmp_path):
    shutil.rmtree(run / "checkpoints" / "20")
    assert memconv("train", write_tiny(tmp_path), "--out", run, "--devices", 1) == 0
    assert metrics(run) == metrics(unbroken)


def test_one_flipped_bit_in_any_file_of_a_checkpoint_is_found(run, tiny, refusal):
    for path, content in contents(run / "checkpoints" / "20").items():
        middle = len(content) // 2
        path.write_bytes(content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :])
        with pytest.raises(UnreadableError, match=r"checkpoints/20: damaged.*older checkpoint with --step=18"):
            load(run)
        assert "damaged" in refusal("train", tiny, "--out", run)
        path.write_bytes(content)
    path.unlink()
    assert not np.array_equal(load(run, step=18).network.classifier.bias[...], 0)


def test_another_config_other_data_and_a_second_process_are_refused(run, tiny, tmp_path, refusal):
    before = contents(run)
    assert "train.seed is 0 there and 1 here" in refusal("train", tiny, "train.seed=1", "--out", run)
    assert "other data" in refusal("train", write_tiny(tmp_path, seed=5), "--out", run)
    with open_run(run, load_config(tiny)):
        assert "another process" in refusal("train", tiny, "--out", run)
    assert contents(run) == before


def test_nothing_of_the_user_s_is_overwritten(run, tiny, tmp_path, refusal):
    (tmp_path / "config.toml").write_text("mine")
    assert "would overwrite its config.toml" in refusal("train", tiny, "--out", tmp_path)
    assert "config.toml" in refusal("train", tiny, "--out", tmp_path / "config.toml")
    assert (tmp_path / "config.toml").read_text() == "mine"
    shutil.rmtree(run / "checkpoints")
    assert "no checkpoint to resume from" in refusal("train", tiny, "--out", run)
    assert len(metrics(run)) == 4


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(tiny, tmp_path, refusal, capsys):
    # Decay this strong multiplies the weights by about −20 in each step.
    options = (
        "optimizer.weight_decay=200",
        "optimizer.momentum=0",
        "optimizer.schedule=constant",
        "optimizer.warmup=0",
    )
    assert "not finite at step" in refusal("train", tiny, *options, "--out", tmp_path, "--devices", 1)
    assert 1 <= len(metrics(tmp_path)) < 4
    assert np.isfinite(losses(tmp_path)).all()
    says = r"the run diverged: .* not finite at step \d+\. Using step \d+, of epoch \d of 4"
    with pytest.warns(UserWarning, match=says):
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(load(tmp_path)))
    for command in (["eval", tmp_path], ["predict", tmp_path, tmp_path / "curves.png"]):
        memconv(*command)
        assert re.search(says, capsys.readouterr().err)


def test_a_step_that_does_not_fit_names_a_batch_that_does(tiny, tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(loop.Training, "first_state", None)  # Nothing may be allocated.
    message = refusal(
        "train", tiny, "train.batch_size=4096", "--out", tmp_path, "--memory-limit", "2MB", "--devices", 1
    )
    batch = int(re.search(r"does not fit.* train\.batch_size=(\d+) fits", message)[1])
    assert 1e6 < plan(load_config(tiny, [f"train.batch_size={batch}"])).peak_bytes < 2e6
    assert not (tmp_path / "run.json").exists()


def test_a_batch_that_the_devices_cannot_share(tiny, tmp_path, refusal):
    assert "set train.batch_size=6" in refusal("train", tiny, "train.batch_size=7", "--out", tmp_path, "--devices", 2)


class Crash(BaseException):
    pass


@pytest.mark.parametrize("point", ["write_checkpoint", "_publish", "_lines", "checkpoints"])
def test_a_crash_at_each_stage_of_a_save_loses_and_doubles_nothing(run, tiny, monkeypatch, point):
    def crash(*_):
        raise Crash

    config, before = load_config(tiny), metrics(run)
    with open_run(run, config) as folder, monkeypatch.context() as patch:
        patch.setattr(run_folder if point.startswith("_") else run_folder.run_format, point, crash)
        folder.save({"a": np.ones(2)}, Progress(step=25, metrics=[*before, {"epoch": 5}]), ends_epoch=True)
        with pytest.raises(Crash):
            folder.wait()
    with open_run(run, config) as folder:
        progress = folder.progress()
        folder.begin(folder.record, progress)
    saved = point in ("_lines", "checkpoints")
    assert (progress.step, metrics(run)) == ((25, [*before, {"epoch": 5}]) if saved else (20, before))


def test_eval_repeats_the_last_line(unbroken, capsys):
    assert memconv("eval", unbroken, "--json") == 0
    result, last = json.loads(capsys.readouterr().out), metrics(unbroken)[-1]
    assert (result["accuracy"], result["examples"], result["step"]) == (last["test_accuracy"], 21, 20)
    assert result["loss"] == pytest.approx(last["test_loss"], rel=1e-5)


@pytest.mark.parametrize("names", [{}, {"class_names": ["é", "[b]", "dark"]}])
def test_eval_matches_other_arrays_to_the_run_s_classes(unbroken, tmp_path, capsys, refusal, names):
    images, labels = shades(21, seed=1)  # The run's own test split.
    np.savez(tmp_path / "a.npz", x=images, y=2 - labels if names else labels, **names)
    assert memconv("eval", unbroken, f"data.path={tmp_path / 'a.npz'}", "--json") == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(metrics(unbroken)[-1]["test_loss"], rel=1e-5)
    np.savez(tmp_path / "a.npz", x=images / 255, y=labels, **names)
    assert "units may differ" in refusal("eval", unbroken, f"data.path={tmp_path / 'a.npz'}")
    assert "no validation split" in refusal("eval", unbroken, "data.split=validation")


def test_eval_leaves_out_what_the_run_trained_on(unbroken, tmp_path, capsys):
    (seen, seen_labels), (new, labels) = shades(70), shades(21, seed=1)
    write_folder(tmp_path, np.r_[seen, new], np.array(["dark", "[b]", "é"])[np.r_[seen_labels, labels]])
    assert memconv("eval", unbroken, f"data.path={tmp_path}") == 0
    last = metrics(unbroken)[-1]
    assert f"of 21; 70 training images left out), loss {last['test_loss']:.4f}" in capsys.readouterr().out


def test_a_short_run_has_the_statistics_of_its_own_weights(unbroken):
    classifier = load(unbroken)
    stem, order = classifier.network.body.stem.layer, training_order(70, 16, seed=0, epoch=3)
    outputs = np.float64(stem.conv(classifier.preprocessing.normalize(shades(70)[0][order, ..., None])))
    np.testing.assert_allclose(stem.norm.mean[...], outputs.mean((0, 1, 2, 3)), atol=1e-5)
    np.testing.assert_allclose(stem.norm.var[...], outputs.var((1, 2, 3)).mean(0), rtol=1e-4)


def test_predict_load_and_eval_agree_on_image_files(unbroken, tmp_path, capsys, refusal):
    images, labels = shades(40, seed=9)
    classifier = load(unbroken)
    names = np.array(classifier.class_names)
    logits = np.asarray(jax.jit(lambda model, x: model(x))(classifier, images[..., None]))
    write_folder(tmp_path, np.stack([images] * 3, axis=-1), names[labels])
    files = sorted(tmp_path.glob("*/*.png"), key=lambda path: path.name)

    assert memconv("predict", unbroken, files[0], tmp_path / "absent.png", *files[1:]) == 1
    shown = capsys.readouterr()
    assert "absent.png" in shown.err
    rows = [line.split("\t") for line in shown.out.splitlines()]
    assert [row[:2] for row in rows] == [[str(f), name] for f, name in zip(files, names[logits.argmax(1)], strict=True)]
    np.testing.assert_allclose([float(row[2]) for row in rows], jax.nn.softmax(logits).max(1), atol=1e-4)

    assert memconv("predict", unbroken, tmp_path) == 0
    assert [line.split("\t") for line in capsys.readouterr().out.splitlines()] == sorted(rows)

    assert memconv("eval", unbroken, f"data.path={tmp_path}", "--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["examples"], result["correct"]) == (40, (logits.argmax(1) == labels).sum())
    for name in names[:2]:  # What is left is one class, and not the run's first.
        shutil.move(tmp_path / name, tmp_path / f".{name}")
    assert memconv("eval", unbroken, f"data.path={tmp_path}", "--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["examples"], result["correct"]) == (13, (logits.argmax(1)[labels == 2] == 2).sum())
    (tmp_path / ".dark").rename(tmp_path / "darker")
    assert "'darker'" in refusal("eval", unbroken, f"data.path={tmp_path}")
    with pytest.raises(ValueError, match=r"trained shape \(6, 6, 1\), got \(40, 6, 6\)"):
        classifier(images)


def test_folders_that_cannot_be_loaded(run, tmp_path):
    with pytest.raises(UnreadableError, match="not a run folder"):
        load(tmp_path)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UnreadableError, match="no checkpoint yet"):
        load(run)
    for content, message in (('{"format": 3}', "upgrade memconv"), ('{"format": 1', "damaged")):
        (run / "run.json").write_text(content)
        with pytest.raises(UnreadableError, match=message):
            load(run)
