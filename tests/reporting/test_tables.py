from reporting.tables import Table


def test_names_stay_text():
    table = Table(["", "AP"], [["=a|b_c <i>$&", 1.0]])
    assert r"| =a\|b_c \<i\>\$\& | 1.00 |" in table.markdown()
    assert r"=a\textbar{}b\_c \textless{}i\textgreater{}\$\& & 1.00" in table.latex()
    assert "'=a|b_c" in table.csv()


def test_the_best_figure_is_bold_and_the_braces_close():
    latex = Table(["", "AP", "boxes"], [["a", 1.0, 9], ["b", 2.0, 9]], for_paper=["AP"]).latex()
    assert r"a & 1.00 \\" in latex and r"b & \textbf{2.00} \\" in latex
    assert latex.count("{") == latex.count("}")
