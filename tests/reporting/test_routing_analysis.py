import pytest

from reporting import results
from reporting import routing_analysis as routing


def test_correlation_is_by_view_and_absent_for_a_constant():
    result = {
        "view": ["a"] * 3 + ["b"] * 3,
        "objects": [1, 2, 3] * 2,
        "t": {"w": [[w, 1] for w in (0, 0.1, 0.2, 1, 0.9, 0.8)]},
    }
    assert [routing.correlation(result, "t", "w", 0, view) for view in ("a", "b")] == pytest.approx([1, -1])
    assert routing.correlation(result, "t", "w", 1, "a") is None


def test_the_table_has_a_signed_r_for_each_pathway():
    values = [[0.1, 0.9], [0.2, 0.8], [0.3, 0.7]]
    analysis = {"pathways": ["dense", "sparse"], "view": ["a"] * 3, "objects": [1, 2, 3]}
    analysis |= dict.fromkeys(routing.TEXTS, {"complexity": values, "weights": values, "aligned_spread": 1})
    rows = results.routing("cpa", 42, analysis)
    assert {row["pathway"]: row["score r, as trained"] for row in rows} == pytest.approx({"dense": 1, "sparse": -1})
