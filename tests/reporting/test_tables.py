from reporting.tables import Table


def test_names_stay_text():
    table = Table(["", "AP"], [["=a|b_c <i>$&", 1.0]])
    assert r"| =a\|b_c \<i\>\$\& | 1.00 |" in table.markdown()
    assert r"=a\textbar{}b\_c \textless{}i\textgreater{}\$\& & 1.00" in table.latex()
    assert "'=a|b_c" in table.csv()


def test_a_table_that_is_wider_than_a_page_is_scaled():
    assert ["resizebox" in Table(["", "AP"], [["a" * width, 1.0]]).latex() for width in (20, 90)] == [False, True]
