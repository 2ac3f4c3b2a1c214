import pytest

import erpn_d2
from erpn_d2.report import Contender, write_comparison
from tests.evaluation.samples import (
    evaluate_outputs,
    make_noisy_outputs,
    record_outputs,
    register_random_dataset,
)
from tests.report.samples import SPECIAL_STRINGS


def write_test_comparison(html_path, *contenders):
    return write_comparison(
        html_path, title="Models", facts={}, contenders=contenders, resamples=100
    )


def test_full_comparison_shows_metrics_costs_and_differences(
    browser, html_path, dataset_name, tmp_path
):
    dataset = register_random_dataset(dataset_name, tmp_path / "data", ["a", "b"], image_count=30)
    names = [SPECIAL_STRINGS[index] for index in (0, 1, 3, 6)]
    contenders, ap = [], []
    for time_factor, (name, noise) in enumerate(zip(names, (2, 5, 0.5, 2), strict=True), start=1):
        outputs = make_noisy_outputs(dataset, noise=noise)
        results = evaluate_outputs(erpn_d2.build_evaluator(dataset), dataset, outputs)
        ap.append(results["bbox"]["AP"])
        contender = Contender(name, record_outputs(dataset, outputs).matches, 0.1 * time_factor)
        contender.training_seconds, contender.progress = 60 * time_factor, [(20, 5.0)]
        contender.stage_seconds = {"backbone": 0.05, SPECIAL_STRINGS[2]: 0.1 * time_factor - 0.05}
        contenders.append(contender)
    bootstrap = write_test_comparison(html_path, *contenders)
    browser.load_and_check(html_path, width=360)
    browser.load_and_check(html_path)

    assert browser.query_all("#metrics th")[1:] == names
    assert browser.query_all("#metrics tbody tr:first-child b") == [f"{value:.1f}" for value in ap]
    assert browser.get_rows("#costs")[0][:3] == [
        "Inference, ms",
        "100.0 1.0\xd7",
        "200.0 2.0\xd7",
    ]
    verdicts = browser.query_all(".verdict")
    expected = "more accurate", "less accurate", "not measurably different"
    assert all(text in verdict for text, verdict in zip(expected, verdicts, strict=True))
    assert verdicts[0].endswith("2.0x as fast at inference.")
    differences = [row for row in browser.get_rows("#differences") if row[0] == "AP"]
    assert [row[1] for row in differences] == [f"{ap[0] - value:+.1f}" for value in ap[1:]]
    assert [row[3] for row in differences] == ["higher", "lower", "not significant"]
    _, low, high = bootstrap.interval(names[0], "AP", minus=names[1])
    assert differences[0][2] == f"{low:+.1f} to {high:+.1f}"
    widths = browser.query_all(".stages .bar i", "e.offsetWidth / e.parentNode.offsetWidth")
    assert widths[:2] + widths[-2:] == pytest.approx([1 / 8, 1 / 8, 1 / 8, 7 / 8], abs=0.01)
    assert browser.query_all("#curves h3") == [
        "AP vs. inference time",
        "AP vs. training time",
        "Precision vs. recall",
        "Recall of 100 proposals vs. IoU",
        "Recall vs. proposal count",
    ]


def test_comparison_without_matches_shows_only_costs(browser, html_path):
    model = Contender("model", inference_seconds=0.1, trained=False)
    baseline = Contender("baseline", inference_seconds=0.6, step_seconds=2.0, trained=False)
    assert write_test_comparison(html_path, model, baseline) is None
    browser.load_and_check(html_path)
    assert "The weights of model, baseline are untrained" in browser.get_text(".warning")
    assert browser.query_all("h2, h3") == ["Cost", "Terms"]
    assert browser.get_rows("#costs")[1] == ["Training iteration, ms", "\N{EN DASH}", "2,000.0"]


def test_baseline_without_proposals_has_no_recall(browser, html_path, dataset_name, tmp_path):
    dataset = register_random_dataset(dataset_name, tmp_path / "data", ["a"])
    model = record_outputs(dataset, make_noisy_outputs(dataset)).matches
    baseline = record_outputs(dataset, make_noisy_outputs(dataset, keys=["instances"])).matches
    write_test_comparison(
        html_path,
        Contender("model", model),
        Contender("baseline", baseline),
        Contender("unevaluated"),
    )
    browser.load_and_check(html_path)
    assert [row[0] for row in browser.get_rows("#differences")] == ["AP", "AP50"]
    assert browser.get_rows("#metrics")[-1][2:] == ["\N{EN DASH}"] * 2


def test_duplicate_names_raise(html_path):
    with pytest.raises(ValueError, match="unique names"):
        write_test_comparison(html_path, Contender("a"), Contender("a"))
