from reporting.tables import as_csv, as_latex, as_markdown


def test_names_stay_text():
    rows = [{"": "=a|b_c <i>$&", "AP": 1.0}]
    assert r"| =a\|b_c \<i\>\$\& | 1.00 |" in as_markdown(rows)
    assert r"=a\textbar{}b\_c \textless{}i\textgreater{}\$\& & 1.00" in as_latex(rows, "")
    assert "'=a|b_c" in as_csv(rows, "")


def test_the_best_figure_is_bold_and_the_braces_close():
    latex = as_latex([{"": "a", "AP": 1.0, "boxes": 9}, {"": "b", "AP": 2.0, "boxes": 9}], "[demo]", ["AP"])
    assert r"a & 1.00 \\" in latex and r"b & \textbf{2.00} \\" in latex
    assert latex.count("{") == latex.count("}")
