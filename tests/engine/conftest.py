import pytest

from erpn_d2 import report


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    """Rendering the report takes longer than these runs. The CLI tests render it."""
    monkeypatch.setattr(report, "write_report", lambda path, **_: path.write_text("skipped"))
