"""Files as people save them give the same rows, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc

import openpyxl
import pandas
import pyarrow.parquet
import pytest
import tiny
from datasets import Dataset, DatasetDict
from xopen import xopen

from burnish import InputError
from burnish.data import spool
from burnish.data.held_out import load_data
from burnish.data.limits import MAX_CHARACTERS
from burnish.data.sources import read_source
from burnish.training.inputs import row_use

RECORDS = [
    {"question": 'Zoë has 3\u2028apples; "two", she says,\nor more?', "answer": "3"},
    {"question": "two", "answer": "2"},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
USER = {"role": "user", "content": "Hi"}


def table(separator=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(
        [header, *(r.values() for r in RECORDS)]
    )
    return text.getvalue()


def parquet(records):
    file = io.BytesIO()
    Dataset.from_list(records).to_parquet(file)
    return file.getvalue()


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def records(path, role="train", **options):
    return [record for _, record in read_source(str(path), role, {"question", "answer"}, print, **options)]


@pytest.fixture
def read(tmp_path):
    def read(content, name="d.jsonl", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tiny.rows(tmp_path / name, **options)

    return read


TEXTS = {
    "d.jsonl": LINES,
    "spaced.jsonl": LINES.replace("\n", "\n \n\ufeff"),
    "lines.json": LINES,
    "list.json": json.dumps(RECORDS, indent=2),
    "list.jsonl": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"data": RECORDS}, indent=1),
    "versioned.json": json.dumps({"version": 1, "data": RECORDS}),
    "splits.json": json.dumps({"test": RECORDS[:1], "train": RECORDS}),
    "columns.json": json.dumps({key: [r[key] for r in RECORDS] for key in RECORDS[0]}),
    "labels.json": pandas.DataFrame(RECORDS, index=["a", "b"]).to_json(),
    **{
        f"pandas-{orient}.json": pandas.DataFrame(RECORDS).to_json(orient=orient)
        for orient in ("columns", "index", "split", "table")
    },
    "case.jsonl": LINES.replace("question", "Question "),
    "numbers.jsonl": LINES.replace('"3"', "3.0").replace('"2"', "2"),
    "d.csv": table(),
    "semicolons.csv": table(";"),
    "hinted.csv": "sep=;\n" + table(";"),
    "title.csv": "My questions, with answers,\n,\n\n" + table() + ",\n\n",
    "case.CSV": table(header=("QUESTION ", "Answer")),
    "joined.csv": table() + "question,answer\n",
    "d.tsv": table("\t"),
    "excel.txt": table("\t"),
}
SAVES = {
    "plain": lambda text: text.rstrip("\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "xz": lambda text: lzma.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_file_reads_the_same_however_it_was_saved(read, name):
    for how, save in SAVES.items():
        rows = read(save(TEXTS[name]), name + ".gz" * (how == "gzip"), method="sft")
        assert [(row.prompt, *row.replies) for row in rows] == [tuple(r.values()) for r in RECORDS], how


def test_the_fingerprint_follows_content_not_storage(read):
    same = [read(LINES), read(table(), "d.csv"), read(parquet(RECORDS), "d.parquet"), tiny.rows(RECORDS)]
    same += [
        read(workbook(a=[list(RECORDS[0]), *([r["question"], int(r["answer"])] for r in RECORDS)]), "d.xlsx")
    ]
    same += [read(LINES, "unpacked.jsonl.gz")]
    assert len({rows.fingerprint for rows in same}) == 1
    assert read(LINES).fingerprint != read(LINES.replace('"2"', '"4"')).fingerprint


def test_a_row_keeps_its_line_however_far_into_the_file(read):
    rng = random.Random(0)
    records = [{"prompt": "é\\\n🙂" * rng.randrange(1, 900), "n": [-1.5e-7, None, 10**30]} for _ in range(99)]
    for text, place in (
        (json.dumps(records, indent=1), "line 786, row 99"),
        ("\n".join(map(json.dumps, records)), "line 99"),
    ):
        rows = read(text)
        assert [row.columns for row in rows] == records and rows[98].place.endswith(place)


def test_a_file_with_one_row_is_not_taken_for_a_table(read):
    for record in (
        {"messages": [USER]},
        {"prompt": [USER], "answer": ["5"]},
        {"prompt": "Hi", "data": [USER]},
    ):
        assert [row.columns for row in read(json.dumps(record), "d.json")] == [record]


def test_a_reader_never_changes_a_cell(tmp_path):
    for name, text, cells in (
        ("d.csv", "question,answer\n007,3.0\n", [["007", "3.0"]]),
        ("d.tsv", 'question\tanswer\n"Hello" means what?\t"Hi"\n', [['"Hello" means what?', '"Hi"']]),
        ("d.tsv", 'question\tanswer\na\t"Hi"\n"Open\tb\n', [["a", '"Hi"'], ['"Open', "b"]]),
        ("d.tsv", "question\nOne, or two?\n", [["One, or two?"]]),
    ):
        (tmp_path / name).write_text(text)
        assert [list(record.values()) for record in records(tmp_path / name)] == cells


@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1252", "Café"), ("cp1251", "Кофе"), ("shift_jis", "喫茶")]
)
def test_a_code_page_is_read_once_it_is_named_and_spares_unicode_files(tmp_path, encoding, word):
    text = f"question\n{word}\n"
    for number, saved_as in enumerate((encoding, "utf-8", "utf-16")):
        (tmp_path / f"{number}.csv").write_bytes(text.encode(saved_as))
        (tmp_path / f"packed-{number}.csv.gz").write_bytes(gzip.compress(text.encode(saved_as)))
    with pytest.raises(InputError, match=r"0\.csv, line 2 is not UTF-8.*data\.encoding"):
        records(tmp_path)
    assert records(tmp_path, encoding=encoding) == [{"question": word}] * 6
    assert tiny.rows(tmp_path / "0.csv", encoding=encoding)[0].prompt == word
    with pytest.raises(InputError, match=r"'data\.encoding' should be an encoding"):
        tiny.config(data={"train": "unused", "encoding": "western"})


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("One line.\nAnother, with a comma.\n", ["One line.", "Another, with a comma."]),
        ("A title\n\n\nIt was\n  dark.\n\nQuestion\n", ["A title", "It was\n  dark.", "Question"]),
        ('Mind the input, output, and so on.\n"No," she said.\n', None),
        ("\tIndented.\n\tAgain.\n", None),
    ],
)
def test_prose_is_read_as_running_text(read, text, rows):
    assert [row.replies[0] for row in read(text, "d.txt", method="sft")] == (rows or text.splitlines())


@pytest.mark.parametrize("separator", ",;\t|")
def test_cells_that_are_full_of_other_delimiters_do_not_decide(tmp_path, separator):
    rows = [{"prompt": "a | b | c", "answer": str(["x", "y", "z"]), "tags (a;b|c), all": "d;e"}] * 3
    with (path := tmp_path / "d.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([rows[0], *(row.values() for row in rows)])
    assert records(path) == rows


def test_a_workbook_gives_each_role_its_sheet(tmp_path):
    path = tmp_path / "d.xlsx"
    train = [
        ["My questions"],
        [],
        [None, "Question", "Answer"],
        [None, "a", 0.1 + 0.2],
        [],
        [None, 12, "3.0"],
    ]
    path.write_bytes(workbook(Notes=[["By Ana"]], Train=train, Test=[["question"], ["b"]]))
    assert records(path) == [{"question": "a", "answer": "0.3"}, {"question": "12", "answer": "3.0"}]
    assert records(path, "eval") == [{"question": "b"}]
    assert tiny.rows(path, reporter=(said := tiny.Reporter()))[1].place.endswith("sheet 'Train', row 6")
    assert said[0].endswith("and leaves Notes, Test.")


def test_tables_from_python(tmp_path):
    rows = [{"prompt": [USER], "answer": "1"}, {"prompt": [USER | {"name": "Ana"}], "answer": None}]
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    frame = pandas.read_parquet(io.BytesIO(parquet(rows)))  # its lists are arrays
    for source in (columns, frame, pandas.DataFrame(rows).set_index("answer"), {"train": frame, "test": []}):
        assert tiny.rows(source).fingerprint == tiny.rows(rows).fingerprint
    (tmp_path / "make.py").write_text(
        "import pandas\nrows = lambda: pandas.DataFrame({'prompt': ['a', 'b']})"
    )
    assert [row.prompt for row in tiny.rows(f"{tmp_path}/make.py:rows")] == ["a", "b"]
    narrow = pandas.DataFrame({"question": ["a"], "answer": [0.1]}).astype({"answer": "float32"})
    assert tiny.rows(narrow, "sft")[0].replies == ("0.1",)
    splits = DatasetDict({name: Dataset.from_list([{"prompt": name}]) for name in ("train", "test")})
    assert sides(splits, splits) == [["train"], ["test"]]
    with pytest.raises(InputError, match=r"different lengths.*'prompt' has 2, 'answer' has 1"):
        tiny.rows({"prompt": ["a", "b"], "answer": ["1"]})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "cut', "is not valid JSON"),
        ('["a"]', "is a list"),
        ('{"text": "a"}', "has no prompt: its columns are text.*data.columns.prompt"),
        ('{"prompt": null}', "'prompt' is empty"),
        ('{"prompt": " "}', "'prompt' is empty"),
        ('{"prompt": {"a": 5}}', "Make it a string or a list"),
        ('{"prompt": []}', "no message to answer"),
        ('{"prompt": [{"who": "human"}]}', "message 1, has no role"),
        ('{"prompt": [{"role": "usr", "content": "a"}]}', "Did you mean 'user'"),
        ('{"prompt": [{"role": "user"}]}', "Make it a string"),
        ('{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "Only text"),
        ('{"prompt": "a", "prompt": "b"}', "given twice"),
        ('{"prompt": "\\ud83d"}', "half a character"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param('{"prompt": "a", "b": ' + "[" * 40 + "]" * 40 + "}", "within 32 levels", id="40"),
        pytest.param('{"prompt": "' + "a" * 3 * MAX_CHARACTERS, "the limit for one row", id="long"),
        ('{"prompt": "Zoë"}'.encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(read, line, message):
    with pytest.raises(InputError, match=f"d.jsonl, line 3.*{message}"):
        read(b'{"prompt": "fine"}\n\n' + (line if isinstance(line, bytes) else line.encode()))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", "\n", "has no rows"),
        ("d.csv", "", "has no rows"),
        ("d.json", json.dumps(RECORDS)[:-1], "cut short"),
        ("d.json", json.dumps(RECORDS) + "[]", "more after the list"),
        ("d.json", '{"data": [\n{"prompt": "Zoë"}]}'.encode("cp1252"), "line 2 is not UTF-8"),
        ("d.json", json.dumps({"test": RECORDS}), "named as held out: test"),
        ("d.xlsx", b"PK\x03\x04\0\0", "cannot be read as a workbook"),
        ("d.jsonl.xz", lzma.compress(LINES.encode())[:-20], "not a whole compressed file"),
        ("d.csv", "question,answer\na,b\nc, and d,e\n", "line 3 has 3 cells where the header has 2"),
        ("d.csv", 'question,answer\n"a,b\nc,d\n', "line 2 has a quote out of place"),
        ("d.csv", "question,Question\na,b\n", "'question' twice"),
        ("d.csv", "question;answer\na;3,5\n", "line 2.*decimal comma"),
        ("d.csv", "task,gold\na,b\n", "line 2 has no prompt: its columns are task, gold"),
        ("d.csv", "question\nZoë\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("d.csv", b"PK\x03\x04\0\0", "Excel workbook"),
        ("d.jsonl", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("d.jsonl.gz", gzip.compress(LINES.encode())[:-20], "not a whole compressed file"),
        ("d.jsonl.gz", gzip.compress(LINES.encode() + b" " * 5 * MAX_CHARACTERS), "the limit for one row"),
        ("d.csv.gz", gzip.compress(b"a" * 5 * MAX_CHARACTERS), "the limit for one row"),
        ("d.parquet", parquet(RECORDS)[:-20], "not a whole Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_broken_file_is_explained(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(content, name)


def test_a_source_that_is_not_there(tmp_path):
    for name, message in (("no.jsonl", "does not exist"), (".", "no data files"), ("*.csv", "no data files")):
        with pytest.raises(InputError, match=message):
            tiny.rows(tmp_path / name)


def test_a_table_with_its_own_names_and_conversations_in_cells(read):
    (row,) = read("Export of May\nTask;Gold\nHi;1\n", "d.csv", columns={"prompt": "Task", "answer": "gold"})
    assert (row.prompt, row.columns["answer"]) == ("Hi", "1")
    for cell in (json.dumps([USER]).replace('"', '""'), str([USER])):
        assert read(f'messages\n"{cell}"\n', "d.csv")[0].prompt == [USER]


@pytest.mark.parametrize(
    "cell", ["Name: system, input, output", "A table:\n| input | output |\nquery,system"]
)
def test_a_row_is_not_taken_for_the_header(read, cell):
    for header, rest in (("question", ""), ("question,answer", ",7")):
        assert [row.prompt for row in read(f'{header}\n"{cell}"{rest}\n', "d.csv")] == [cell]


def test_a_link_is_read_by_its_own_name(tmp_path):
    (tmp_path / "blob").write_text(table())
    (tmp_path / "d.csv").symlink_to(tmp_path / "blob")
    assert len(tiny.rows(tmp_path / "d.csv")) == 2


@pytest.mark.parametrize("kind", [pyarrow.float32(), pyarrow.decimal128(9, 3)])
def test_numbers_in_parquet_read_as_they_were_written(tmp_path, kind):
    answers = pyarrow.array(["0.1", "1200"]).cast(kind)
    pyarrow.parquet.write_table(
        pyarrow.table({"question": ["a", "b"], "answer": answers}), tmp_path / "d.parquet"
    )
    assert [row.replies for row in tiny.rows(tmp_path / "d.parquet", "sft")] == [("0.1",), ("1200",)]


def add(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        with xopen(folder / name, "w") as file:
            file.write(json.dumps({"prompt": name}))


@pytest.mark.parametrize(
    "names",
    [
        "training_data validation_data test_data",
        "trainset testset",
        "rows evaluation holdout",
        "rows held-out",
        "rows test_rows",
        "myTrain myTest",
        "latest val2017",
        "training_data/a training_data/test",
        "train_test_split/train train_test_split/test",
        "a/rows dev/rows",
    ],
)
def test_a_file_that_is_named_as_held_out_is_not_trained_on(tmp_path, names):
    names = [f"{name}.jsonl" for name in names.split()]
    add(tmp_path, *names)
    for source in (tmp_path, tmp_path / "**/*.jsonl"):
        assert sides(source, tmp_path) == [names[:1], names[1:2]]
    tiny.rows(tmp_path, reporter=(said := tiny.Reporter()))
    assert said[0].endswith(f"and leaves {', '.join(sorted(names[1:]))}.")


def test_held_out_files_are_trained_on_only_by_name(tmp_path):
    add(tmp_path, "dev_tools.jsonl")
    with pytest.raises(InputError, match=r"named as held out: dev_tools\.jsonl"):
        tiny.rows(tmp_path)
    add(tmp_path, "billing.jsonl")
    assert len(tiny.rows(tmp_path, reporter=(said := tiny.Reporter()))) == 1
    assert "dev_tools.jsonl. To train on such a file, rename it" in said[1]
    for name in ("dev_tools.jsonl", "dev_*"):
        assert sides(tmp_path / name, None)[0] == ["dev_tools.jsonl"]


def test_every_file_of_a_folder_is_read_or_named(tmp_path):
    add(tmp_path, "part1.jsonl", "part1.jsonl.bz2", "part3.jsonl.zst", "part4.pkl")
    for name in ("part1.xlsx", "part2.xlsx"):
        (tmp_path / name).write_bytes(workbook(a=[["prompt"], [name]]))
    (tmp_path / "metadata.json").write_text('{"system": "linux", "rows": 3}')
    (tmp_path / "counts.json").write_text('{"part1": 1}')
    rows = tiny.rows(tmp_path, reporter=(said := tiny.Reporter()))
    assert [row.prompt for row in rows] == ["part1.jsonl", "part2.xlsx", "part3.jsonl.zst"]
    assert said[0].endswith("leaves counts.json, metadata.json, part1.jsonl.bz2, part1.xlsx, part4.pkl.")
    assert said[1].startswith("warning:") and "part4.pkl" in said[1]


def test_a_table_adds_no_null_keys(read):
    tools = [[{"name": "f", "parameters": {"properties": {name: {"type": "string"}}}}] for name in "ab"]
    records = [{"prompt": [USER], "tools": tools[0]}, {"prompt": [USER | {"name": "Ana"}], "tools": tools[1]}]
    expected = [(row.prompt, row.tools) for row in tiny.rows(records)]
    for rows in (tiny.rows(Dataset.from_list(records)), read(parquet(records), "d.parquet")):
        assert [(row.prompt, row.tools) for row in rows] == expected


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "main").mkdir()
    for name in ("train-0", "train-1", "test"):
        (tmp_path / f"main/{name}.jsonl").write_text(json.dumps({"prompt": name}))
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files:\n"
        "  - {split: train, path: main/train-*}\n  - {split: test, path: main/test*}\n---\n"
    )
    return tmp_path


def sides(train, held_out):
    config = tiny.config(data={"train": train, "eval": held_out})
    return [[row.prompt for row in side] for side in load_data(config.data, row_use(config), tiny.Reporter())]


def test_a_folder_gives_each_role_its_own_files_and_a_pattern_what_it_matches(folder):
    assert sides(folder, folder) == [["train-0", "train-1"], ["test"]]
    assert sides(folder / "**/t*-*.jsonl", folder / "*/*1.*") == [["train-0", "train-1"], ["train-1"]]


def test_a_data_set_by_config_and_split(folder, monkeypatch, tmp_path_factory):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
    hub = {"hub": str(folder), "config": "main"}
    assert sides(hub, hub) == [["train-0", "train-1"], ["test"]]
    assert sides(hub | {"split": "train[:1]"}, hub | {"split": "train"}) == [
        ["train-0"],
        ["train-0", "train-1"],
    ]
    with pytest.raises(InputError, match=r"cannot be loaded as a data set.*'nope'"):
        sides(hub | {"config": "nope"}, None)


def test_a_data_set_that_was_saved_to_disk(tmp_path):
    splits = {name: Dataset.from_list([{"prompt": name}]) for name in ("train", "test")}
    DatasetDict(splits).save_to_disk(tmp_path)
    assert sides(tmp_path, tmp_path) == [["train"], ["test"]]


@pytest.mark.parametrize("name", ["d.jsonl", "d.csv"])
def test_rows_are_not_held_in_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(spool, "_IN_MEMORY", 1)
    records = [json.dumps({"prompt": f"{n} {'x' * 10_000}"}) for n in range(2000)]
    lines = {
        "d.jsonl": records,
        "d.csv": ["prompt", *(r[11:-1] for r in records)],
    }
    (tmp_path / name).write_text("\n".join(lines[name]))
    tracemalloc.start()
    try:
        rows = tiny.rows(tmp_path / name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(rows), rows[1999].prompt[:5], rows[3].prompt[:2]) == (2000, "1999 ", "3 ")
    assert peak < (tmp_path / name).stat().st_size / 5


@pytest.mark.parametrize(
    ("rows", "warns"), [('"Hello means?\tHi\nHow long?"\t5\n', True), ('"One\nTwo\nThree"\t5\n', False)]
)
def test_stray_quotes_that_join_the_rows_of_a_tsv_are_named(tmp_path, rows, warns):
    warnings = []
    (tmp_path / "d.tsv").write_text("question\tanswer\n" + rows)
    records(tmp_path / "d.tsv", warn=warnings.append)
    assert any("line 2 has a quoted cell" in warning for warning in warnings) == warns


def test_devtest_is_held_out(tmp_path):
    for name in ("train", "devtest"):
        (tmp_path / f"{name}.jsonl").write_text(LINES)
    assert records(tmp_path) == RECORDS
