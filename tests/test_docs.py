import re

import pytest

from support import ROOT, run_python


@pytest.mark.parametrize("page", ["README.md", "docs/models.md", "docs/operations.md", "docs/grouped.md"])
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    done = run_python("-c", "\n".join(examples))
    assert examples and done.returncode == 0, done.stderr
