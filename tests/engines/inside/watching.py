"""What the checks of both engines share: seeing which weights we multiply by, and judging each layer's result."""

import contextlib

import tiny_llama
import torch

from aiter_gemm.dispatch import state
from aiter_gemm.integrations.engines import layers

PLACE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
_IN_A_LAYER = "self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"
NAMES = [*(f"model.layers.0.{name}" for name in _IN_A_LAYER), "lm_head"]
MLP = "model.layers.0.mlp"


@contextlib.contextmanager
def weights_seen(only_gated=False):
    """The address of the weights of each product that goes through us."""
    seen, plan_for = set(), state.plan_for

    def noting(call):
        plan, lasts = plan_for(call)
        if only_gated and not call.epilogue.is_gated:
            return plan, lasts
        return (lambda operands: seen.add(operands.w.data_ptr()) or plan(operands)), lasts

    state.drop_plans()
    state.plan_for = noting
    try:
        yield seen
    finally:
        state.plan_for = plan_for
        state.drop_plans()


def address_of(layer):
    return next(iter(layers.parameters_of(layer).values())).data_ptr()


def product_of(model, name):
    """The layer's `forward`, or for the head what the model's logits processor calls."""
    layer = model.get_submodule(name)
    if name != "lm_head":
        return lambda x: layer(x)[0]
    if hasattr(model.logits_processor, "_compute_lm_head"):
        return lambda x: model.logits_processor._compute_lm_head(x, layer)
    return lambda x: model.logits_processor(layer, x)


def inputs_for(model, name, rows):
    return tiny_llama.inputs(rows, layers.depth_of(model.get_submodule(name))).to(PLACE)


def assert_right(y, x, checkpoint, name):
    """Against fp64. The weights may be rounded to bf16, and the result once before the bias and once after."""
    matrix, bias = checkpoint.of(name)
    x = x.cpu().double()
    exact, spread = x @ matrix.T, (x.square() @ matrix.square().T).sqrt()
    assert (y.dtype, y.shape) == (torch.bfloat16, exact.shape)
    allowed = 2**-8 * (exact.abs() + (exact + bias).abs() + 4 * spread)
    assert ((y.cpu() - exact - bias).abs() / allowed).max() <= 1, name


def routed(model, checkpoint, sizes=(1, 5, 40)):
    """Checks every layer, and gives the names of those that went through us."""
    with weights_seen() as seen, torch.inference_mode():
        for name in NAMES:
            for rows in sizes:
                assert_right(product_of(model, name)(x := inputs_for(model, name, rows)), x, checkpoint, name)
    return [name for name in NAMES if address_of(model.get_submodule(name)) in seen]


def captured(model, rows):
    """Captures each layer, and gives a function that replays the graphs and checks them against a checkpoint."""
    graphs = {}
    for name in NAMES:
        x, graph = inputs_for(model, name, rows), torch.cuda.CUDAGraph()
        with weights_seen() as seen, torch.no_grad(), torch.cuda.graph(graph):
            graphs[name] = graph, x, product_of(model, name)(x)
        assert seen == {address_of(model.get_submodule(name))}

    def check(checkpoint):
        for name, (graph, x, y) in graphs.items():
            x.copy_(inputs_for(model, name, rows))
            graph.replay()
            assert_right(y, x, checkpoint, name)

    return check


def check_compiled(model, checkpoint, backend):
    """One graph serves every M, as in the engines."""
    torch.compiler.reset()
    products = [product_of(model, name) for name in NAMES[:-1]]
    compiled = torch.compile(
        lambda inputs: [product(x) for product, x in zip(products, inputs, strict=True)],
        backend=backend,
        fullgraph=True,
    )
    with weights_seen() as seen, torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (7, 2, 40):
            inputs = [inputs_for(model, name, rows) for name in NAMES[:-1]]
            for x in inputs:
                torch._dynamo.mark_dynamic(x, 0)
            for name, x, y in zip(NAMES, inputs, compiled(inputs), strict=False):
                assert_right(y, x, checkpoint, name)
    assert seen == {address_of(model.get_submodule(name)) for name in NAMES[:-1]}


def is_fused(model, checkpoint, backend=None):
    """Checks what the MLP gives its last layer, and says whether that came from one product."""
    mlp, given = model.get_submodule(MLP), []
    torch.compiler.reset()
    function = torch.compile(mlp, backend=backend, fullgraph=True, dynamic=True) if backend else mlp
    with (
        weights_seen(only_gated=True) as seen,
        torch.no_grad(),
        mlp.down_proj.register_forward_pre_hook(lambda layer, arguments: given.append(arguments[0])),
    ):
        for rows in (5, 40) if backend else (1, 5, 40):
            x = inputs_for(model, NAMES[2], rows)
            assert function(x).shape == x.shape
            matrix, x = checkpoint.of(NAMES[2])[0], x.cpu().double()
            (gate, up), spread = (x @ matrix.T).chunk(2, 1), (x.square() @ matrix.square().T).sqrt().chunk(2, 1)
            of_gate, of_up = (2**-8 * (2 * a.abs() + 4 * b) for a, b in zip((gate, up), spread, strict=True))
            exact = (silu := torch.nn.functional.silu(gate)) * up
            allowed = 1.1 * of_gate * (up.abs() + of_up) + of_up * silu.abs() + 2**-7 * exact.abs()
            assert ((given.pop().cpu() - exact).abs() <= allowed).all()
    return seen == {address_of(mlp.gate_up_proj)}


def assert_invariant(model):
    with torch.no_grad():
        for name in (*NAMES, MLP):
            x = inputs_for(model, NAMES[2] if name == MLP else name, 300)
            product = model.get_submodule(MLP) if name == MLP else product_of(model, name)
            whole = product(x)
            assert all(torch.equal(product(x[-rows:].clone()), whole[-rows:]) for rows in (1, 5, 40)), name
