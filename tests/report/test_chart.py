import numpy as np
import pytest

from erpn_d2.report.chart import Chart, format_log_axis


@pytest.mark.parametrize(
    "values", [[1], [30, 40], [1, 100], [1, 200], [1, 1000], [2e-4, 0.02], [2**-15, 2**15]], ids=str
)
def test_log_axis_has_few_distinct_labels(values):
    with Chart("title").open_axes("x", "y") as axes:
        axes.plot(values, np.ones(len(values)))
        axes.set_xscale("log")
        format_log_axis(axes.xaxis)
        low, high = axes.get_xlim()
        labels = [
            t.get_text() for t in axes.get_xticklabels() if low <= t.get_position()[0] <= high
        ]
    assert 2 <= len(set(labels)) == len(labels) <= 8
    assert all(low <= float(label) <= high for label in labels)
