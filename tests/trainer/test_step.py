import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from scipy.special import log_softmax

from memconv.memory._report import MemoryReport
from memconv.models._run_format import named_arrays
from train import planning
from train.augment import augment
from train.budget import abstract_step, loss_function
from train.config import OptimizerConfig
from train.config_files import load_config
from train.data.batches import Feeder
from train.data.source import Split
from train.devices import Devices
from train.evaluation import evaluate, make_scorer
from train.optimizer import decay_mask, make_optimizer, make_schedule
from train.step import abstract_training


def small(*overrides):
    return load_config("digits-ordinary", ["model.blocks=1", "model.width=4", *overrides])


def test_warm_up_then_cosine():
    steps = np.arange(10)
    cosine = make_schedule(OptimizerConfig(learning_rate=3, warmup=0.2), 10)(steps)
    np.testing.assert_allclose(cosine, [1, 2, *(1.5 * (1 + np.cos(np.pi * steps[:8] / 8)))], rtol=1e-5)
    restarted = make_schedule(OptimizerConfig(learning_rate=3, warmup=0.2), 20, restarts=[10])(np.arange(20))
    np.testing.assert_allclose(restarted, np.tile(cosine, 2), rtol=1e-6)
    np.testing.assert_allclose(
        make_schedule(OptimizerConfig(learning_rate=3, warmup=0, schedule="constant"), 10)(steps), 3
    )


@pytest.mark.parametrize(
    ("conv", "decayed"),
    [
        ("similarity", {"layer.conv.kernel", "first.conv.kernel", "second.conv.kernel"}),
        ("distance", {"layer.conv.kernel", "first.conv.kernel", "second.conv.kernel"}),  # No template factor either.
        ("distance model.raw=true", set()),
        ("adder model.raw=true", {"layer.conv.kernel"}),  # Its ordinary stem.
        ("p4", {"layer.conv.free", "first.conv.free", "second.conv.free"}),
    ],
)
def test_weight_decay_leaves_templates_norms_and_biases_alone(conv, decayed):
    config = small(*f"model.conv={conv}".split())
    mask = named_arrays(decay_mask(config, abstract_training(config).abstract_state.params))
    assert {".".join(name.split(".")[-3:]) for name in mask if mask[name]} == decayed | {"classifier.kernel"}


@pytest.mark.parametrize(
    ("name", "kernel", "templates"), [("sgd", -0.1 * 1.9 * (3 + 0.5 * 2), -0.4 * 1.9 * 3), ("adamw", -0.2, -0.4)]
)
def test_the_first_update(name, kernel, templates):
    options = {"name": name, "learning_rate": 0.1, "warmup": 0, "weight_decay": 0.5, "template_factor": 4}
    params = {"conv": {"kernel": jnp.float32(2), "templates": jnp.float32(2)}}
    optimizer = make_optimizer(small().replace(optimizer=options), params, steps=10)
    updates, _ = jax.jit(optimizer.update)(jax.tree.map(lambda p: p + 1, params), optimizer.init(params), params)
    np.testing.assert_allclose(jax.tree.leaves(updates), [kernel, templates], rtol=1e-4)


def test_crops_and_flips_are_all_and_only_the_allowed_ones():
    image = np.arange(1.0, 25, dtype=np.float32).reshape(3, 4, 2)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    allowed = {padded[i : i + 3, j : j + 4][:, ::way].tobytes() for i in range(3) for j in range(3) for way in (1, -1)}
    batch = jax.jit(augment, static_argnums=(2, 3))(jax.random.key(0), np.stack([image] * 300), 1, True)
    assert {row.tobytes() for row in np.asarray(batch)} == allowed


def test_accumulation_averages_the_parts_and_labels_are_smoothed():
    options = ("optimizer.name=sgd", "optimizer.momentum=0", "optimizer.warmup=0", "optimizer.weight_decay=0")
    training = abstract_training(small(*options, "train.accumulate=2", "train.label_smoothing=0.2"))
    rng = np.random.default_rng(0)
    state = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), training.abstract_state)
    state = state._replace(params=jax.tree.map(lambda a: rng.normal(size=a.shape).astype(a.dtype), state.params))
    images, labels = rng.integers(0, 255, (8, 8, 8, 1), np.uint8), np.arange(8)
    new, loss = jax.jit(training.step)(state, images, labels)

    gradient, inputs = jax.jit(jax.value_and_grad(training.loss, has_aux=True)), (images - 128.0) / 64
    (first_loss, stats), first = gradient(state.params, state.stats, inputs[0::2], labels[0::2])
    (second_loss, stats), second = gradient(state.params, stats, inputs[1::2], labels[1::2])
    rate = training.config.optimizer.learning_rate
    expected = jax.tree.map(
        lambda p, a, b: p - rate * (np.float64(a) + b) / 2, state.params, *jax.device_get((first, second))
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), (new.params, new.stats), (expected, stats))
    np.testing.assert_allclose(loss, (first_loss + second_loss) / 2, rtol=1e-6)

    state.params["classifier"]["kernel"] *= 0  # Now the logits are the classifier's bias.
    (loss, _), _ = gradient(state.params, state.stats, inputs[:4], labels[:4])
    logs = log_softmax(np.float64(state.params["classifier"]["bias"]))
    np.testing.assert_allclose(loss, -0.8 * logs[:4].mean() - 0.2 * logs.mean(), rtol=1e-6)


def test_bfloat16_keeps_the_state_and_the_loss_in_float32():
    step, args, _ = abstract_step(small("model.dtype=bfloat16"))
    traced = step.trace(*args)
    assert "bf16[32,8,8,4]" in str(traced.jaxpr)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(traced.out_info)} == {"float32", "int32"}


@pytest.mark.parametrize(("batch_size", "resident"), [(4, True), (6, False), (32, True)])
def test_evaluation_counts_each_example_once(batch_size, resident):
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(13, 3)).astype(np.float32), rng.integers(0, 3, 13, np.int32)
    devices = Devices(2)
    feeder = Feeder(Split(logits[:, None, None], labels, ""), devices, resident)
    score = evaluate(make_scorer(lambda _, images: images[:, 0, 0], devices), None, feeder, batch_size)
    assert (score.examples, score.correct) == (13, (logits.argmax(1) == labels).sum())
    np.testing.assert_allclose(score.loss, -log_softmax(np.float64(logits), 1)[range(13), labels].mean(), rtol=1e-6)


def test_a_step_is_described_without_its_data():
    config = load_config("imagenet-ordinary", ["data.path=absent"])
    state, images, _ = abstract_step(config).shapes
    assert images.shape == (256, 224, 224, 3)
    assert sum(leaf.size for leaf in jax.tree.leaves(state.params)) == 11_689_512  # ResNet-18's published count.
    state, _, _ = abstract_step(load_config("imagenet-resnet50", ["model.conv=ordinary"])).shapes
    assert sum(leaf.size for leaf in jax.tree.leaves(state.params)) == 25_557_032  # ResNet-50's.
    loss, args = loss_function(small())
    assert jax.eval_shape(loss, *args).shape == ()


def test_a_sharded_similarity_step_gathers_nothing():
    devices = Devices(2)
    config = small("model.conv=similarity", "train.accumulate=2", "data.crop_padding=1", "data.flip=true")
    step, (state, *batch), _ = abstract_step(config)
    batch = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=NamedSharding(devices.mesh, PartitionSpec("batch")))
        for a in batch
    ]
    with jax.set_mesh(devices.mesh):
        program = step.lower(state, *batch).compile().as_text()
    assert "all-reduce" in program
    assert "all-gather" not in program
    assert "all-to-all" not in program


@pytest.mark.parametrize(
    ("peak", "most_tries"),
    [(lambda n: 5000 + 70 * n, 4), (lambda n: 5000 + max(3000, 70 * n), 6), (lambda n: 5000 + 900 * (n // 13), 30)],
)
@pytest.mark.parametrize("limit", [100, 9000, 10**6])
def test_the_largest_batch_is_exact_in_few_tries(monkeypatch, peak, most_tries, limit):
    tries = []

    def plan(config, target):
        tries.append(config.train.batch_size)
        return MemoryReport("cpu", 4000, 4000, peak(tries[-1]) - 4000, 4000)

    monkeypatch.setattr(planning, "plan", plan)
    expected = max((n for n in range(2, 20_000, 2) if peak(n) <= limit), default=0)
    assert planning.largest_batch(small("train.accumulate=2"), limit) == expected
    assert len(tries) <= most_tries
