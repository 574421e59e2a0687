from pathlib import Path

import pytest
from helpers import rows
from hypothesis import given
from hypothesis import strategies as st

from m40clean import BadInput
from m40clean.manifest import read_manifest
from m40clean.tables import read_table, write_table


@pytest.mark.parametrize(
    "text",
    [
        'id,action,value,reason\na b,scale,2.5,"x, y"',
        "\ufeffsep=;\r\nID;Action;Value;Reason\r\n;;;\r\na b;SCALE;2,5;x, y\r\n\r\n",
        "My edits, 2 May\n\n id \tvalue\taction\treason\t\n a b \t2.5\tscale\tx, y\t\n",
        '"id", "action", "value", "reason"\r"a b", "scale", "2.5", "x, y" \rid,action,value,reason\r',
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(text):
    Path("m.csv").write_bytes(text.encode())
    (edit,) = read_manifest(Path("m.csv"))
    assert (edit.id, edit.action, edit.linear()[0, 0], edit.reason) == ("a b", "scale", 2.5, "x, y")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no header"),
        ("id,action\n".encode("utf-16"), "UTF-8"),
        (b"id,action,id\n", "two columns"),
        (b"id,action\na,drop,b\n", "line 2: 3 cells"),
        (b'id,action,reason\na,drop,"open\nb,drop,\n', "unclosed quote"),
        (b"id,action\n\na,delete\n", "line 3: the action 'delete'"),
        (b"id,action,value\na,rotate,90\n", "y:90"),
        (b"id,action,value\na,rotate,y:nan\n", "y:90"),
        (b"id,action,value\na,scale,-1\n", "above 0"),
        (b"id;action;value\na;scale;1,000\n", "decimals or thousands"),
    ],
)
def test_a_bad_manifest_names_file_and_cause(data, cause):
    Path("m.csv").write_bytes(data)
    with pytest.raises(BadInput, match=f"m.csv.*{cause}"):
        read_manifest(Path("m.csv"))


@given(st.text("=+-@'\",;a1é \n").map(str.strip).filter(lambda text: " \n" not in text))
def test_text_survives_and_never_runs_in_a_spreadsheet(text):
    write_table(Path("t.csv"), ["id", "n"], [[text, -1.5]])
    assert read_table(Path("t.csv"), ["id"]).rows[0][1] == [text, "-1.5"]
    cell = rows("t.csv")[0]["id"]
    assert not cell.startswith(("=", "+", "-", "@")) or cell[1:].isdigit()
