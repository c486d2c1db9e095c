"""`tune --from`."""

import pandas as pd

from aiter_gemm.core.problem import Problem, Solution
from support import row_for, write_rows


def test_only_what_has_won_for_the_same_weights_nearby_is_tried(command, tmp_path):
    seeds = (
        row_for(Problem(m, 32, 64), Solution("torch", kernel), arch="sm90")
        for m, kernel in ((8, "swap"), (16, "retired"), (64, "fp32"))
    )
    write_rows(tmp_path / "other.csv", *seeds)
    (tmp_path / "shapes.csv").write_text("M,N,K\n16,32,64\n1,32,64\n")
    status, _, err = command("tune", "-i", "shapes.csv", "--from", "other.csv", "--profile", "all.csv", "--device=cpu")
    assert status == 0, err
    profile = pd.read_csv(tmp_path / "all.csv")
    tried = profile.solution.str.removeprefix("torch ").groupby(profile.problem).agg(set).to_dict()
    assert tried == {"16x32x64 bf16": {"default", "swap"}, "1x32x64 bf16": {"default", "fp32", "swap", "swap_fp32"}}
