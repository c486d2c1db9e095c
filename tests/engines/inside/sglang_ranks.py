"""Two ranks of SGLang's model runner share a 4-bit MLP, and each checks the whole result."""

import multiprocessing
import sys
from pathlib import Path

import tiny_llama
import torch
from sglang_on_a_cpu import get_free_port, runner_for

# isort: split
from sglang.srt.plugins import load_plugins
from watching import MLP, NAMES, address_of, weights_seen


def check(checkpoint, x, rank, port):
    load_plugins()
    with runner_for(checkpoint.path, rank, port, tp_size=2) as runner, weights_seen() as seen, torch.no_grad():
        y = runner.model.model.layers[0].mlp(x)
    torch.distributed.all_reduce(y)  # Its MLP leaves that to the next step.
    gate, up = (x.double() @ checkpoint.of(NAMES[2])[0].T).chunk(2, -1)
    exact = (torch.nn.functional.silu(gate) * up) @ checkpoint.of(NAMES[3])[0].T
    torch.testing.assert_close(y.double(), exact, rtol=2**-7, atol=2**-5 * exact.std().item())
    assert seen == {address_of(runner.model.get_submodule(name)) for name in NAMES[2:4]}
    assert "forward" in vars(runner.model.get_submodule(MLP))
    print("right, and routed")


if __name__ == "__main__":
    written, rows, free = tiny_llama.write(Path(sys.argv[1]), "awq"), tiny_llama.inputs(5, 256), get_free_port()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=check, args=(written, rows, rank, free)) for rank in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    sys.exit(any(each.exitcode for each in ranks))
