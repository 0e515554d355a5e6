import pytest

from samebits.runs.order import rows_of_step
from samebits.runs.rows import digest, read_rows


def read(tmp_path, content):
    (tmp_path / "rows.jsonl").write_bytes(content)
    return read_rows(tmp_path / "rows.jsonl")


def test_files_are_read_as_people_save_them(tmp_path):
    rows = read(tmp_path, '\ufeff\r\n{"text": "a\u2028b\x85"}\r\n \r\n{"text": "é"}'.encode())
    assert [(row.line, row.fields()) for row in rows] == [(2, {"text": "a\u2028b\x85"}), (4, {"text": "é"})]
    assert digest(rows) == digest(read(tmp_path, '{"text": "a\u2028b\x85"}\n{"text": "é"}\n'.encode()))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "not JSON"),
        (b'{"text": "\xe9"}', "not UTF-8"),
        (b'[{"text": "a"}]', "one JSON object"),
        (b'{"question": "a"}', "question"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(ValueError, match=f"rows.jsonl, line 3: .*{message}"):
        read(tmp_path, b'{"text": "a"}\n\n' + line)


def test_each_pass_takes_every_row_once_in_a_new_order():
    taken = [i for step in range(5) for i in rows_of_step(10, 4, 0, step)]
    assert sorted(taken[:10]) == sorted(taken[10:]) == list(range(10))
    assert taken[:10] != taken[10:]
    assert rows_of_step(10, 20, 0, 0) == taken != rows_of_step(10, 20, 1, 0)
    assert rows_of_step(10, 4, 0, 1) == taken[4:8]
