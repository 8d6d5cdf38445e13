"""The benchmark's plumbing. Its speeds are for people to read, not for tests to assert."""

import pandas as pd
import pytest
import torch

import etvk_lab as lab
from etvk_lab.cli.bench import main
from etvk_lab.cli.bench.timing import checked_error


@pytest.mark.slow
def test_rows_name_their_device_and_stand_beside_pytorch(tmp_path, capsys):
    assert main(["linear 1x", "pos=1023", "--csv", str(tmp_path / "bench.csv")]) == 0
    table = pd.read_csv(tmp_path / "bench.csv")
    assert len(table) == 2 and table.device[0] in capsys.readouterr().out
    assert table.time_vs_torch.tolist() == pytest.approx((table.lab / table.torch).tolist(), 1e-3)
    assert (table.error < 5e-3).all()


def test_a_wrong_result_gets_no_timing():
    with pytest.raises(lab.LabError, match="not timed"):
        checked_error(torch.ones(4), torch.tensor([1, 1, 1, 1.1]), 5e-3)
