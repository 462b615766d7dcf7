"""memconv itself, through its public functions and with their defaults."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

import memconv
from benchmarks.contenders.formulas import Function, cross_entropy, loop_term
from benchmarks.contenders.jax_program import JaxProgram
from benchmarks.terms import CUSTOM
from benchmarks.work import ADDER_ETA, CLASSES, Conv, Dense, Inputs, Loop, Step, Tied, Work
from memconv.models._spec import ModelSpec


def build(work: Work) -> JaxProgram:
    match work:
        case Conv():
            return JaxProgram(work, lambda a: _conv(work, a))
        case Tied():
            return JaxProgram(work, lambda a: _tied(work, a))
        case Loop():
            term = functools.partial(loop_term, jnp, work)
            return JaxProgram(work, lambda a: memconv.accumulate(term, a["w"], a["fixed"], a["x"]))
        case Step():
            return JaxProgram(work, _loss(work))
    raise TypeError(f"memconv has no form of work={work!r}")


def _conv(layer: Conv, a: Inputs) -> jax.Array:
    if layer.op == "custom":
        term, kinds, combine = CUSTOM[layer.metric]
        params = (a[f"parameter{i}"] for i in range(len(kinds)))
        return memconv.custom_conv(functools.partial(term, jnp), a["x"], *params, combine=combine, **layer.options)
    if layer.op == "adder":
        return memconv.adder_conv(a["x"], a["kernel"], eta=ADDER_ETA, **layer.options)
    options = {"metric": layer.metric, **layer.options}
    if layer.op == "similarity":
        return memconv.similarity_conv(a["x"], a["templates"], a["kernel"], **options)
    return memconv.distance_conv(a["x"], a["kernel"], per_channel=layer.per_channel, reduce=layer.reduce, **options)


def _tied(work: Tied, a: Inputs) -> jax.Array:
    symmetry, layer = work.symmetry, work.layer
    if isinstance(symmetry, int):
        symmetry = memconv.symmetry.Indexed(a["table"], symmetry)
    if isinstance(layer, Dense):
        return memconv.symmetric_dense(a["x"], a["free"], symmetry, layer.features)
    return memconv.symmetric_conv(a["x"], a["free"], symmetry, layer.window, layer.features, **layer.options)


def _loss(step: Step) -> Function:
    """The loss of `memconv.models.ResNet18`, with the parameters that the peers get."""
    keys = {name: getattr(step, name) for name in ("conv", "metric", "width", "blocks")}
    spec = ModelSpec.model_validate(keys | {"raw": True})  # The peers compute the plain formulas.
    model = nnx.eval_shape(lambda: spec.build(3, CLASSES, rngs=nnx.Rngs(0)))
    graph, parameters, *statistics = nnx.split(model, nnx.Param, ...)

    def loss(inputs: Inputs) -> jax.Array:
        given = nnx.map_state(lambda path, old: old.replace(inputs["/".join(map(str, path))]), parameters)
        network = nnx.merge(graph, given, *jax.tree.map(jnp.zeros_like, statistics), copy=True)
        return cross_entropy(jnp, network(inputs["images"]), inputs["labels"])

    return loss
