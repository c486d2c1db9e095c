import re
import shutil

import pytest

from support import HAS_GPU, ROOT, run_python


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/models.md",
        "docs/operations.md",
        "docs/grouped.md",
        "docs/quantized.md",
        "docs/warmup-tuning.md",
    ],
)
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    done = run_python("-c", "\n".join(examples))
    assert examples and done.returncode == 0, done.stderr


TRIAL = """
import torch, aiter_gemm
from aiter_gemm.core.problem import Problem, Solution
from aiter_gemm.dispatch import state
from aiter_gemm.ops.w8 import w8_gemm
from aiter_gemm.tables.rows import Shape
from aiter_gemm.testing.products import make_operands
from aiter_gemm.testing.reference import reference
place = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
plain = make_operands(Shape(Problem(40, 48, 200, "fp16", "fp16", "fp16", bias=True)), place)
with state.forcing(Solution.of("triton", "simple", side=32)):
    print(aiter_gemm.tgemm.explain(*plain[:3]).source, reference(plain).error(aiter_gemm.tgemm.mm(*plain[:3])) <= 1)
packed = make_operands(Shape(Problem(4, 48, 64, "fp16", "int8", "fp16", scale="none/1x64", op="w8")), place)
exact = packed.x.double() @ (packed.w * packed.scale_b).double().T
print(torch.allclose(w8_gemm(packed.x, packed.w, packed.scale_b).double(), exact, 1e-3, 1e-3))
"""


@pytest.mark.triton
def test_the_kernel_and_the_format_that_the_docs_add_work(tmp_path):
    package = shutil.copytree(ROOT / "aiter_gemm", tmp_path / "aiter_gemm")
    (package / "configs").symlink_to(ROOT / "configs")

    def edit(name, old, new):
        (package / name).write_text((package / name).read_text().replace(old, new, 1))

    for name, code in re.findall(
        r"```python\n# aiter_gemm/(.*?)\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S
    ):
        if name.endswith(", in _KERNELS"):
            edit(name.partition(",")[0], "_KERNELS = (\n", f"_KERNELS = (\n{code},")
        else:
            (package / name).write_text(code)
    edit("formats/__init__.py", "\nFORMATS =", "from .w8 import W8\nFORMATS =")
    edit("formats/__init__.py", "for each in (", "for each in (W8(), ")
    done = run_python("-c", TRIAL, cwd=tmp_path, TRITON_INTERPRET=str(int(not HAS_GPU)))
    assert done.stdout.split() == ["forced", "True", "True"], done.stderr
