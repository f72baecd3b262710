import pytest

from pipelines.errors import UnusableInputError
from pipelines.tables import read_table


@pytest.mark.parametrize(
    "text",
    [
        "case\tsplit\na\ttraining\n",
        "\ufeffOur cases;;\r\n\r\nSplit;Note; CASE \r\n;;\r\ntraining;x, y; a\r\n\r\n",
        '"case","split",\r"a","training"',
        '"a\nnote",case,split\n"two ""full""\nlines",a,training\n',
        'case,split,note\n"a" ,training,5" wide\u2028or so\n',
    ],
)
def test_read_table_accepts_any_separator_and_layout(tmp_path, text):
    (tmp_path / "t").write_bytes(text.encode())
    assert [(row["case"], row["split"]) for row in read_table(tmp_path / "t", ("case", "split"))] == [("a", "training")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"case\tfold\n", "no header"),
        ("case\tsplit".encode("utf-16"), "UTF-8"),
        (b'case,split,note\na,x,"left\nb,x,\n', "line 2: a quote is not closed"),
        (b'case,split,note\na,x,"left\nb,x,"right"\n', "line 2: a quote is not closed"),
        (b'case,split,"note\na,x,\n', "line 1: a quote is not closed"),
        pytest.param(b'case,split\na,"x\n' + b"b,x\n" * 50_000, "quote is not closed", id="long"),
        (b"case,split,Split\na,x,y\n", '"split" and "Split"'),
    ],
)
def test_read_table_reports_cause_of_invalid_file(tmp_path, content, message):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(UnusableInputError, match=message):
        read_table(tmp_path / "t", ("case", "split"))
