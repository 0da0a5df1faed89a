import csv

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from workbench import WorkbenchError
from workbench.tasks import data, table

NAMES = ["NEGATIVE", "POSITIVE"]
TEXTS = ["Fine, really; a caf\u00e9 to love", "NA", "It drags on and on"]
A, B, C = TEXTS


def read(tmp_path, content, name="data.csv", encoding="utf-8"):
    (tmp_path / name).write_bytes(content.encode(encoding))
    return data.read(tmp_path / name, "evaluation", NAMES)[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "content",
    [
        f'text,label\n"{A}",1\n{B},0\n{C},0\n',
        f'Text;LABEL\r\n"{A}";Positive\r\n\r\n;\r\n{B};negative\r\n{C};NEGATIVE',
        f"label\ttext_a\n1\t{A} \n0\t{B}\n0\t{C}\n",
        f"{A}\t1\n{B}\t0\n{C}\t0\n",
        f'My reviews,,\n\nid,Review Text,sentiment\n1,"{A}",1.0\n2,{B},0.0\n3,{C},0.0\n',
        f'sep=;\nOpinion;Verdict\n"{A}";1\n{B};0\n{C};0\n',
    ],
)
def test_files_as_people_save_them(tmp_path, content, encoding):
    examples = read(tmp_path, content, encoding=encoding)
    assert (examples.texts, examples.labels) == (TEXTS, [1, 0, 0])


def test_a_stray_quote_swallows_no_row(tmp_path):
    examples = read(tmp_path, '"so it begins\t1\nplain\t0\nand ends"\t1\n"hi" he said\t0\n', "data.tsv")
    assert examples.texts == ['"so it begins', "plain", 'and ends"', '"hi" he said']


def test_prose_with_commas_is_one_column(tmp_path):
    lines = ["Slow at first, but worth the wait", "We came for the view, and stayed for the food", "No"]
    examples = read(tmp_path, "\n".join(lines), "data.txt")
    assert (examples.texts, examples.labels) == (lines, None)


def test_pairs(tmp_path):
    assert read(tmp_path, "sentence1,sentence2,label\na,b,1\n").pairs == ["b"]


@given(
    rows=st.lists(
        st.tuples(st.from_regex(r'[a-z][a-z ,;"\n]{0,20}[a-z"]', fullmatch=True), st.integers(0, 1)), min_size=1
    ),
    delimiter=st.sampled_from(",;"),
)
def test_whatever_a_csv_writer_writes(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("csv") / "data.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("text", "label"), *rows])
    examples = data.read(path, "evaluation", NAMES)[0]
    assert list(zip(examples.texts, examples.labels, strict=True)) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("text,label\n", "header and no rows"),
        ("text,label\ngood,1\nmeh,neutral\n", "Line 3 .* 'neutral'"),
        ("text,label\ngood,1\nbad,\n", "Line 3 .* no label"),
        ("text,label\ngood,1\nbad,2\n", "0 or NEGATIVE, 1 or POSITIVE"),
        ("text,label\ngood,1\nfine,1\nbad, sad,0\n", "Line 4 .* 3 columns"),
        ("a good film,1,0\na bad film,0,1\n", "Cannot tell which columns"),
        ("PK\x03\x04\0\0\0\x08\0", "not text"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(WorkbenchError, match=message):
        read(tmp_path, content)


def test_too_large_a_file_is_refused(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(table.MAX_BYTES + 1)
    with pytest.raises(WorkbenchError, match="larger than 100 MB"):
        data.read(tmp_path / "big.csv", "evaluation", NAMES)


def test_the_sample_keeps_calibration_apart():
    evaluation, calibration = tiny.sample("evaluation"), tiny.sample("calibration")
    assert (len(evaluation.texts), len(calibration.texts)) == (320, 640)
    assert not set(evaluation.texts) & set(calibration.texts)
    assert data.read(None, "evaluation", ["spam", "ham"])[0].labels is None


def test_a_second_column_of_prose_is_never_dropped_in_silence(tmp_path):
    assert read(tmp_path, "question,sentence,label\nwhy so,it is so,1\n").pairs == ["it is so"]
    with pytest.raises(WorkbenchError, match="Cannot tell which columns"):
        read(tmp_path, "claim,evidence,label\nit rains,it is wet outside,1\n")
