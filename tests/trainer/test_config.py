import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trainer.helpers import memconv

from train.config import FIELDS, Config
from train.config_files import as_toml, load_config, shipped_configs, to_toml
from train.errors import UserError

CLEAN = '[data]\nsize = [8, 8]\nflip = true\n[optimizer]\nname = "sgd"\nlearning_rate = 0.001\n[train]\nepochs = 1000\n'


def load(tmp_path, content, *overrides):
    path = tmp_path / "mine.toml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(path, overrides)


def test_every_shipped_config_loads_and_is_listed(capsys):
    assert memconv("configs") == 0
    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert list(listed) == list(shipped_configs())
    assert len({load_config(name) for name in listed}) == len(listed)


@pytest.mark.parametrize("data", ["digits", "fashion", "cifar10"])
def test_each_variant_has_a_config(data):
    models = [load_config(name).model for name in shipped_configs() if name.startswith(data)]
    assert {model.conv for model in models} == {"similarity", "distance", "adder", "mirror", "p4", "ordinary"}
    assert "squared_l2" in {model.metric for model in models}


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "  # note\n\n\t"),
        CLEAN.replace("1000", '"1000"').replace("0.001", "'1e-3'").replace("true", '"True"'),
        CLEAN.replace("1000", "1e3").replace("[8, 8]", "8"),
        "format = 2\n" + CLEAN,
    ],
)
def test_forms_of_a_file_give_the_same_config(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[train]\nepoch = 3", "unknown key train.epoch; did you mean train.epochs?"),
        ("[trian]\nepochs = 3", "unknown key trian.epochs; did you mean train.epochs?"),
        ("epochs = 3", "unknown key epochs; did you mean train.epochs?"),
        ("[train]\nlr = 3", "did you mean optimizer.learning_rate?"),
        ("extend = 'digits'", "did you mean extends?"),
        ("[model]\nconv = 'Similarty'", 'did you mean "similarity"?'),
        ("[train]\nepochs = 0", "train.epochs = 0: input should be greater than or equal to 1"),
        ("[train]\nepochs = true", "train.epochs = true"),
        ("[train]\nepochs = 2.5", "train.epochs = 2.5"),
        ("[optimizer]\nlearning_rate = inf", "optimizer.learning_rate = Infinity"),
        ("[optimizer]\nlearning_rate = 0,1", "line 2, column 18): learning_rate = 0,1"),
        ("[model]\nconv = “adder”", "straight quotes"),
        ("[train]\nbatch_size = 10\naccumulate = 4", "in [train], batch_size = 10 must be a multiple of accumulate"),
        ("[train]\nepochs = 1\nepochs = 2", "not valid TOML"),
        ("[train]\nepochs =\xa03", "epochs =\\xa03"),
        ("# Not saved yet.", "sets no key"),
        ("format = 3", "reads configs of format 1"),
        ("extends = 'mine.toml'", "extends itself"),
        ("extends = 'digts'", "did you mean digits?"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (b"#" * 16_000_001, "limit of 16 MB"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_mistake_names_the_file_and_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=f"mine.toml: .*{re.escape(message)}".replace(".*", "(?s:.*)")):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("optimizer.learning_rate=1e-2", 0.01),
        ("optimizer.learning_rate = .5", 0.5),
        ("data.flip=False", False),
        ("data.size=16", [16, 16]),
        ("data.size=16,12", [16, 12]),
        ("data.size=none", None),
        ("data.path=2024", "2024"),
        ("data.path=a=b,c #1", "a=b,c #1"),
        ("data.path=C:\\new", "C:\\new"),
        ("data.class_names=cat,dog", ["cat", "dog"]),
        ("data.class_names=1,2", ["1", "2"]),
        ("model.blocks=1", [1]),
        ("model.blocks=[1, 2]", [1, 2]),
        ("model.blocks=(1, 2)", [1, 2]),
        ("model.policy=none", "none"),
        ('model.conv="adder"', "adder"),
    ],
)
def test_overrides(tmp_path, override, value):
    assert load(tmp_path, CLEAN, override).flat()[override.partition("=")[0].strip()] == value


def test_mistakes_on_the_command_line(refusal):
    assert refusal("train", "model.widht=3") == "command line: unknown key model.widht; did you mean model.width?\n"
    assert "did you mean cifar10-adder?" in refusal("train", "cifar-adder")
    assert "section.key=value" in refusal("train", "digits", "train.epochs", "3")
    assert "go together" in refusal("train", "--processes", 2)
    assert "HOST:PORT" in refusal("train", "--coordinator", "127.0.0.1", "--processes", 2, "--process-id", 0)


def test_a_file_extends_a_shipped_config_or_its_neighbour(tmp_path):
    (tmp_path / "base.toml").write_text("extends = 'cifar10-adder'\ntrain.epochs = 7\ntrain.seed = 1")
    config = load(tmp_path, "extends = 'base.toml'\ntrain.seed = 2", "model.width=8")
    assert (config.model.conv, config.train.epochs, config.train.seed, config.model.width) == ("adder", 7, 2, 8)


def test_a_config_of_format_1_has_raw_layers_unless_it_takes_a_shipped_recipe(tmp_path):
    assert load(tmp_path, "format = 1\n" + CLEAN) == load(tmp_path, CLEAN, "model.raw=true")
    assert load(tmp_path, "format = 1\nextends = 'digits-adder'") == load_config("digits-adder")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text(min_size=1), st.floats(1e-12, 1e20), st.none() | st.lists(st.text(), max_size=3))
def test_a_written_config_reads_back(tmp_path_factory, path, rate, names):
    config = Config().replace(data={"path": path, "class_names": names}, optimizer={"learning_rate": rate})
    assert load(tmp_path_factory.getbasetemp(), to_toml(config)) == config


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(list(FIELDS)), st.text("01.,-e[]{}=\"' at\n", max_size=6))
def test_any_override_is_taken_or_refused_with_a_message(key, text):
    try:
        assert isinstance(load_config("digits", [f"{key}={text}"]), Config)
    except UserError as error:
        assert "command line" in str(error)


def test_the_reference_has_every_key_with_its_default_and_choices():
    page = (Path(__file__).parents[2] / "docs" / "config.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"^\| `(\w+\.\w+)` \| (.*) \|$", page, re.MULTILINE))
    assert list(rows) == list(FIELDS)
    for key, default in Config().flat().items():
        assert rows[key].startswith(f"`{as_toml(default)}` | {FIELDS[key].description}")
        choices = [choice for choice in getattr(FIELDS[key].annotation, "__args__", ()) if isinstance(choice, str)]
        assert rows[key].partition(" One of ")[2] == (", ".join(f"`{c}`" for c in choices) + "." if choices else "")
