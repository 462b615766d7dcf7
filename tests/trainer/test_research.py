"""More epochs, runs side by side, TensorBoard, fine-tuning and layers of one's own."""

import json
import shutil
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from models.test_pretrained import tiny_weights
from safetensors.numpy import save_file
from trainer.helpers import memconv, metrics, shades

from memconv.models import ResNet50, UnreadableError, load, pretrained
from memconv.nnx import SimilarityConv
from train.config_files import load_config
from train.continuing import default_folder


@pytest.fixture(scope="module")
def longer(unbroken, tiny, tmp_path_factory):
    run = shutil.copytree(unbroken, tmp_path_factory.mktemp("runs") / "_$longer^[b]$")
    assert memconv("train", tiny, "train.epochs=6", "--out", run, "--devices", 1, "--tensorboard") == 0
    return run


def test_added_epochs_follow_the_run_s_own(longer, unbroken, tiny, refusal):
    lines = metrics(longer)
    assert (lines[:4], [line["epoch"] for line in lines[4:]]) == (metrics(unbroken), [5, 6])
    assert lines[-1]["train_loss"] < lines[3]["train_loss"]
    assert json.loads((longer / "summary.json").read_text())["accuracy"] == lines[-1]["test_accuracy"]
    assert load_config(longer / "config.toml") == load_config(tiny, ["train.epochs=6", "train.restarts=4"])
    assert memconv("train", tiny, "train.epochs=6", "--out", longer) == 0
    assert "train.epochs is 6 there and 4 here" in refusal("train", tiny, "--out", longer)
    assert "train.seed" in refusal("train", tiny, "train.epochs=8", "train.seed=1", "--out", longer)


def test_tensorboard_has_each_step(longer):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(longer / "tensorboard")).Reload()
    losses, scores = (
        {event.step: make_ndarray(event.tensor_proto) for event in events.Tensors(name)}
        for name in ("train/loss", "test/accuracy")
    )
    assert (list(losses), list(scores)) == (list(range(21, 31)), [25, 30])
    last = metrics(longer)[-1]
    np.testing.assert_allclose(np.mean(list(losses.values())[5:]), last["train_loss"], rtol=1e-6)
    np.testing.assert_allclose(scores[30], last["test_accuracy"], rtol=1e-6)


def test_runs_side_by_side(longer, unbroken, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert memconv("runs", unbroken, longer.parent, tmp_path, "--plot", tmp_path / "all.svg") == 1
    shown = capsys.readouterr()
    assert f"{tmp_path}: not a run folder" in shown.err
    for text in (longer.name, "train.epochs=4", "6/6", f"{metrics(longer)[-1]['test_accuracy']:.2%} test"):
        assert text in shown.out
    assert "train.seed" not in shown.out
    assert longer.name in (tmp_path / "all.svg").read_text()
    assert memconv("runs", longer, unbroken, "--json") == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["metrics"] for row in rows] == [metrics(longer), metrics(unbroken)]


def test_a_command_finds_its_run_under_another_release_s_name(unbroken, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(unbroken, "runs/tiny-0123abcd")
    assert default_folder("tiny.toml", load_config(tiny)).name == "tiny-0123abcd"
    for override in ("train.epochs=5", "data.path=other.npz"):
        assert default_folder("tiny.toml", load_config(tiny, [override])).name != "tiny-0123abcd"


# A rate so low that the weights stay where they start.
STILL = ("train.epochs=1", "optimizer.learning_rate=1e-12", "--devices", 1, "--no-compare")


def body(network):
    return jax.tree.leaves(nnx.state(network.body, nnx.Param))


def test_fine_tuning_an_earlier_run(run, tiny, tmp_path, capsys, refusal):
    (seen, _), (images, labels) = shades(70), shades(20, seed=7)
    test = {"x_test": np.r_[seen[:3], shades(5, seed=8)[0]] / 255, "y_test": np.arange(8) % 2}
    np.savez(tmp_path / "new.npz", x=images / 255, y=labels % 2, **test)
    command = ("train", tiny, f"data.path={tmp_path / 'new.npz'}", f"train.start_from={run}", "model.width=8", *STILL)
    assert 'model.conv="ordinary"' in refusal(*command, "model.conv=adder", "--out", tmp_path / "new")
    assert memconv(*command, "--out", tmp_path / "new") == 0
    messages = capsys.readouterr().err
    assert "model.width=4" in messages
    assert "Left out 3 of the 8" in messages  # The earlier run trained on them.
    old, new = load(run), load(tmp_path / "new")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7), body(old.network), body(new.network))
    assert new.network.classifier.kernel.shape == (4, 2)
    np.testing.assert_allclose(new.preprocessing.normalize(seen / 255), old.preprocessing.normalize(seen), atol=1e-5)
    shutil.rmtree(run)
    assert memconv(*command, "--out", tmp_path / "new") == 0


def test_fine_tuning_pretrained_weights_as_a_similarity(tiny, tmp_path, refusal):
    weights = {name: array for name, array in tiny_weights(bottleneck=True).items() if "layer2" not in name}
    save_file(weights | {"fc.weight": weights["fc.weight"][:, :8].copy()}, file := tmp_path / "net.safetensors")
    command = ("train", tiny, f"train.start_from={file}", *STILL, "--out", tmp_path / "new")
    assert "start as an ordinary convolution" in refusal(*command, "model.conv=distance")
    assert "neither a run folder nor" in refusal(*command, f"train.start_from={tmp_path}")
    assert memconv(*command, "model.conv=similarity") == 0
    source, new = pretrained(file, SimilarityConv), load(tmp_path / "new")
    assert isinstance(new.network, ResNet50)
    assert (new.network.padding, new.network.classes, new.preprocessing.shape) == ("even", 3, (6, 6, 3))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7), body(source), body(new.network))
    np.testing.assert_allclose(new.preprocessing.mean, np.multiply((0.485, 0.456, 0.406), 255), rtol=1e-6)


OWN_LAYER = """
import jax.numpy as jnp
from flax import nnx

class Tanh(nnx.Conv):
    def __init__(self, *args, rngs, **options):
        super().__init__(*args, rngs=rngs, **options)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.dropout(jnp.tanh(super().__call__(x)))
"""


def test_a_layer_of_one_s_own_is_imported_only_at_the_user_s_word(tiny, tmp_path, monkeypatch, capsys, refusal):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_layers.py").write_text(OWN_LAYER)
    assert "cannot import this layer" in refusal("train", tiny, "model.conv=my_layers:Absent", "--out", "run")
    assert memconv("train", tiny, "model.conv=my_layers:Tanh", *STILL, "--out", "run") == 0
    layer = sys.modules.pop("my_layers").Tanh
    (tmp_path / "child.toml").write_text("extends = 'run/config.toml'")
    for command in (("eval", "run"), ("predict", "run", "run/curves.png")):
        assert "--layer=my_layers:Tanh" in refusal(*command)
    for command in (("train", "run/config.toml"), ("compare", "child.toml")):
        assert "add model.conv=my_layers:Tanh" in refusal(*command)
    assert "other layers" in refusal("train", tiny, "train.start_from=run")
    assert memconv("runs", "run") == 0
    with pytest.raises(UnreadableError, match="imports nothing"):
        load("run")
    assert load("run", conv=layer).network.body.stem.layer.conv.dropout.rngs.count[...] == 5  # A mask for each step.
    assert "" not in sys.path
    assert "my_layers" not in sys.modules
    capsys.readouterr()
    assert memconv("eval", "run", "--layer", "my_layers:Tanh", "--json") == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(metrics(tmp_path / "run")[0]["test_loss"])
    del sys.modules["my_layers"]
