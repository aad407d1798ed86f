"""Question files in each container and layout, and the `data` command."""

import ast
import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys
import unicodedata
import zipfile
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest

from boundary_jax.cli.main import run
from boundary_jax.data.files import MAX_ROW
from boundary_jax.data.questions import read_questions
from boundary_jax.errors import InputError
from boundary_jax.trajectory import Question
from tests.tiny import read_jsonl, write_jsonl

PAIRS = [('Who wrote "Émile", and when?', "Rousseau, 1762"), ("How tall; in metres?", "1.90"), ("Which code?", "007")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
WRAPPER = "Reason inside <think> and </think>. For example, <answer> Paris </answer>. Question: {}\n"


def table(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, **options).writerows(rows)
    return text.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def zipped(text):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("set/q.jsonl", text)
        archive.writestr("__MACOSX/set/._q.jsonl", "\0")
    return file.getvalue()


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def pairs(source):
    return [(question.text, *question.golds) for question in read_questions(source)]


def user(text):
    return [{"role": "user", "content": text}]


CSV = table([("question", "answer"), *PAIRS])
FILES = {
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "indented.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"Version": 1.0, "Data": ROWS, "Domain": "Web"}),
    "one-after-another.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "decomposed.jsonl": unicodedata.normalize("NFD", "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)),
    "no-suffix": JSONL,
    "q.jsonl.bz2": bz2.compress(JSONL.encode()),
    "q.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "q.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
    "q.zip": zipped(JSONL),
    "q.parquet": parquet(ROWS),
    "q.parquet.gz": gzip.compress(parquet(ROWS)),
    "q.CSV.GZ": gzip.compress(CSV.encode()),
    "tabs.csv": table([("question", "answer"), *PAIRS], "\t"),
    "semicolons.csv": "sep=;\n" + table([(" Question ", "ANSWER"), *PAIRS], ";", quoting=csv.QUOTE_ALL),
    "title.csv": "Questions,\nQuery,all of them\n\n" + CSV + ",\n  \n",
    "pandas.csv": table([("", "answer", "question", ""), *((n, a, q, "") for n, (q, a) in enumerate(PAIRS))]),
    "joined.csv": CSV.replace("Which code", "question,answer\r\nWhich code"),
    "old-mac.csv": CSV.replace("\r\n", "\r"),
    "headless.csv": table(PAIRS),
    "dpr-titled.csv": "My set\n\n" + table([(n, q, repr([a])) for n, (q, a) in enumerate(PAIRS)], "\t"),
    "dpr.qa.csv": table([(question, repr([answer])) for question, answer in PAIRS], "\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_same_questions(tmp_path, name):
    assert pairs(saved(tmp_path, name, FILES[name])) == PAIRS


def test_a_tsv_that_quotes_nothing_keeps_its_quotations(tmp_path):
    path = saved(tmp_path, "q.tsv", 'question\tanswer\n"Help" is by whom?\tThe Beatles\nWho?\tMe\n')
    assert pairs(path) == [('"Help" is by whom?', "The Beatles"), ("Who?", "Me")]


def test_a_json_document_longer_than_the_window_keeps_its_lines(tmp_path):
    rows = [{"question": f"q{n}", "answer": "a", "context": "é" * (200_000 if n == 5 else 90)} for n in range(3000)]
    assert [pair[0] for pair in pairs(saved(tmp_path, "q.json", json.dumps(rows)))] == [f"q{n}" for n in range(3000)]
    with pytest.raises(InputError, match=r"q.json:15002 \(row 3001\): no gold answers"):
        read_questions(saved(tmp_path, "q.json", json.dumps([*rows, {"question": "last"}], indent=1)))


@pytest.mark.parametrize(
    ("row", "golds", "titles"),
    [
        ({"answer": "a", "supporting_facts": [["T", 0], ["T", 2], ["U", 1]]}, "a", "TU"),
        (
            {"golden_answers": ["a"], "metadata": {"supporting_facts": {"title": ["T", "U"], "sent_id": [0, 1]}}},
            "a",
            "TU",
        ),
        ({"answer": "a", "metadata": {"question_decomposition": [{"support_paragraph": {"title": "T"}}]}}, "a", "T"),
        (
            {
                "answer": "a",
                "answer_aliases": ["b", "a"],
                "answerable": True,
                "question_decomposition": [{"question": "sub", "answer": "z"}],
                "paragraphs": [{"title": "T", "is_supporting": False}, {"title": "U", "is_supporting": True}],
            },
            "ab",
            "U",
        ),
        ({"Answer": {"Aliases": ["b", "a"], "Value": "a", "NormalizedAliases": ["z"]}}, "ab", ""),
        ({"answers": {"text": ["a", "b"], "answer_start": [3, 9]}}, "ab", ""),
        ({"possible_answers": '["a", "b"]', "obj": "z", "s_wiki_title": "T"}, "ab", "T"),
        ({"reward_model": {"ground_truth": {"target": ["a", "b"]}}}, "ab", ""),
        ({"reward_model": {"ground_truth": "a<|answer_split|>b"}}, "ab", ""),
        ({"Golden Answers": "['a' 'b']"}, "ab", ""),
        ({"answer": "a", "answers": ["a", "b"]}, "ab", ""),
        ({"ground_truth": "a", "answer": "what a model said", "true_class": "known"}, "a", ""),
        ({"answer": "[sic]"}, ["[sic]"], ""),
        ({"answer": [1969.0, 0, float("nan")]}, ["1969", "0"], ""),
        ({"unanswerable": True}, "", ""),
        ({"answer": "", "Unanswerable": "TRUE"}, "", ""),
        ({"answer": "a", "answerable": False}, "", ""),
        ({"answer": "a", "is_impossible": ""}, "a", ""),
    ],
)
def test_answers_aliases_titles_and_marks(tmp_path, row, golds, titles):
    path = write_jsonl(tmp_path / "mine.jsonl", [{"question": "Who?", **row}])
    assert read_questions(path) == [Question("mine_0", "Who?", tuple(golds), "mine", tuple(titles))]


def test_each_row_keeps_its_benchmark(tmp_path):
    marks = [{"data_source": "tq"}, {"data_source": "mix", "extra_info": {"source": "/nq/2wiki_500.jsonl"}}]
    marks += [{"data_source": "mix"}, {"benchmark": "nq_hard"}, {"source": "a newspaper"}]
    path = write_jsonl(tmp_path / "Hotpot_QA-dev.jsonl", [ROWS[0] | mark for mark in marks])
    assert [q.source for q in read_questions(path)] == ["triviaqa", "2wikimultihopqa", "mix", "nq_hard", "hotpotqa"]
    assert {q.source for q in read_questions(f"{path}#name=ours")} == {"ours"}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": user("Who is Q?")},
        {"prompt": [{"role": "system", "content": "You are a helpful assistant."}, *user("Who is Q?")]},
        {"prompt": user(WRAPPER.format("Who is Q?"))},
        {"prompt": repr(user(WRAPPER.format("Who is Q?")))},
        {"prompt": "<|im_start|>user\n" + WRAPPER.format("Who is Q?<|im_end|>") + "<|im_start|>assistant\n"},
        {"prompt": "Be brief.\nQuestion: Who is P?\nAnswer: Pat\nQuestion: Who is Q?\nAnswer:"},
        {"messages": user("Question: Who is Q?\nPut your final answer in \\boxed{}.")},
        {"prompt": user("Search, then say who is Q."), "extra_info": {"question": "Who is Q?"}},
        {"question": WRAPPER.format("Who is Q?")},
    ],
)
def test_a_question_is_taken_out_of_its_instructions(tmp_path, row):
    assert pairs(write_jsonl(tmp_path / "q.jsonl", [row | {"answer": "a"}])) == [("Who is Q?", "a")]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{} Write it inside <answer> and </answer>.", "q.jsonl: cannot tell the question from the instructions"),
        ("Answer the following question. {}", "every prompt holds 'Answer the following question.'"),
        ("Question: {}\nSei knapp.", "q.jsonl: cannot tell where the prompt's question ends"),
        ("Suche im Netz. {}", "every prompt holds 'Suche im Netz.'"),
        ("{} Keep it short.", "every prompt holds .*Keep it short"),
    ],
)
def test_instructions_that_cannot_be_removed_are_refused(tmp_path, template, cause):
    rows = [{"prompt": user(template.format(question)), "answer": answer} for question, answer in PAIRS]
    with pytest.raises(InputError, match=f"{cause}.* add #question=prompt to keep the prompts whole"):
        read_questions(write_jsonl(tmp_path / "q.jsonl", rows))
    assert pairs(f"{tmp_path}/q.jsonl#question=prompt") == [(template.format(q), answer) for q, answer in PAIRS]


def test_a_question_that_only_sounds_like_instructions_is_kept(tmp_path):
    texts = ['Who sang "Step by Step"?', "Who was first to answer the question, and when?", "Who wrote Avenue Q: Live?"]
    path = write_jsonl(tmp_path / "q.jsonl", [{"prompt": user(text), "answer": "a"} for text in texts])
    assert [question.text for question in read_questions(path)] == texts


@pytest.mark.parametrize(
    ("content", "cause", "choice", "expected"),
    [
        ("b,,a,\nc,,d,e\n", r"#question=1,answer=3\+4", "question=1,answer=3+4", ["ba", "cde"]),
        ("Frage;Antwort\nx;y\n", "the row is: Frage, Antwort", "question=frage,answer=Antwort", ["xy"]),
        ("question,answer,Answer\nx,y,z\n", "columns 2 and 3 have the same name", "answer=3", ["xz"]),
        ("question,a1,a2\nx,y,z\n", "no header names the answer column", "answer=a1+a2", ["xyz"]),
        ("question,a1,a2\nx,y,z\n", "no header names the answer column", "question=1,answer=3", ["xz"]),
        ('{"question": "x", "query": "y", "answer": "z"}', "question and query differ", "question=query", ["yz"]),
        ('{"question": "x", "answer": "y", "answers": ["z"]}', "answers and answer differ", "answer=answer", ["xy"]),
        ('{"in": {"deep": "x"}, "answer": "y"}', "the row has in, answer", "question=in.deep", ["xy"]),
    ],
)
def test_ambiguous_columns_are_named_and_the_users_choice_is_taken(tmp_path, content, cause, choice, expected):
    path = saved(tmp_path, "mine", content)
    with pytest.raises(InputError, match=f"mine:1: .*{cause}"):
        read_questions(path)
    assert ["".join(pair) for pair in pairs(f"{path}#{choice}")] == expected


BAD_FILES = {
    "comma.csv": (CSV + "When?,July 20, 1969\n", ":5: a value is in no known column"),
    "quote.csv": (CSV + '"Who?,a\nWhy?,b\n', ":5: a value's quotes do not pair up"),
    "blank.csv": (CSV + '"Two\nlines?",a\nWhy?,\n', ":7: no gold answers; answer is empty"),
    "list.csv": (CSV + "Who?,\"['a', 'b]\"\n", ":5: .* begins like a list"),
    "curly.csv": (CSV + "Who?,[\u2018a\u2019]\n", ":5: .* begins like a list"),
    "third.csv": (table(PAIRS * 100) + "Who?,a,b\n", ":301: a value is in no known column"),
    "ids.csv": ("1,Who?\n2,Why?\n", ":1: no header names the question or answer column"),
    "latin.csv": ((CSV.replace("É", "E") + "Où?,a\n").encode("latin-1"), ":5: the text is not UTF-8"),
    "header.csv": ("question,answer\n", " holds no questions"),
    "empty.json": ("", " holds no questions"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-2], ":13: not valid JSON"),
    "typo.json": (json.dumps(ROWS, indent=1).replace('"1.90"', "1.9O"), ":8: not valid JSON"),
    "texts.json": ('["Who?"]', r":1 \(row 1\): expected one JSON object"),
    "two.json": (json.dumps({"data": ROWS, "examples": ROWS}), ":1: cannot tell whether the rows are under data"),
    "hidden.jsonl": (JSONL + '{"question": "Who?", "answer": {"value": "<unk>"}}', ":4: no gold answers"),
    "mark.jsonl": (JSONL + '{"question": "Who?", "answerable": "maybe"}', ":4: answerable must be true or false"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], ": Compressed file ended"),
    "null.parquet": (parquet([*ROWS, {"question": None, "answer": "a"}]), r" \(row 4\): no question"),
    "cut.parquet": (parquet(ROWS)[:-9], " as parquet"),
    "lfs.jsonl": ("version https://git-lfs.github.com/spec/v1\n", " is a Git LFS pointer"),
    "book.xlsx": (zipped(""), " is a workbook"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, name):
    content, cause = BAD_FILES[name]
    with pytest.raises(InputError, match=name + cause):
        read_questions(saved(tmp_path, name, content))


@pytest.mark.parametrize(
    ("name", "start", "line"),
    [("q.jsonl", JSONL + '{"question": "', 4), ("q.json", '[\n{"question": "', 2), ("q.csv", CSV, 5)],
)
def test_a_row_over_the_limit_is_refused_before_its_end(tmp_path, name, start, line):
    filler = gzip.compress(b"x" * (1 << 20))
    # What follows the row is damaged, so reading that far would give another message.
    path = saved(tmp_path, f"{name}.gz", gzip.compress(start.encode()) + filler * (3 * MAX_ROW >> 20) + b"damaged")
    with pytest.raises(InputError, match=f"{name}.gz:{line}: the row is over the limit of 67,108,864 characters"):
        read_questions(path)


def test_the_limit_is_on_a_row_and_not_on_a_line(tmp_path):
    rows = [row | {"context": "x" * (MAX_ROW // 2)} for row in ROWS]
    assert pairs(saved(tmp_path, "q.json", json.dumps(rows))) == PAIRS


def test_the_data_command_writes_what_reads_back_the_same_and_reports_overlap(tmp_path, capsys):
    rows = [
        {"prompt": user(WRAPPER.format("WHICH CODE")), "answers": ["['x']", "y"], "data_source": "2wiki", "_id": 7},
        {"question": "Who next?", "unanswerable": True, "supporting_titles": ["T"]},
    ]
    inputs = [saved(tmp_path, "a.csv", CSV), write_jsonl(tmp_path / "b.jsonl", rows)]
    output = tmp_path / "out.jsonl"
    assert run(["data", *(f"--input={path}" for path in inputs), f"--output={output}"]) == 0
    assert read_questions(output) == read_questions(inputs[0]) + read_questions(inputs[1])
    assert read_jsonl(output)[3:] == [
        {"id": "7", "question": "WHICH CODE", "golden_answers": ["['x']", "y"], "benchmark": "2wikimultihopqa"},
        {"id": "b_1", "question": "Who next?", "golden_answers": [], "benchmark": "b", "supporting_titles": ["T"],
         "unanswerable": True},
    ]  # fmt: skip
    assert f"Overlap: 1 of the questions of {inputs[1]} are also in {inputs[0]}" in capsys.readouterr().out


def test_the_data_command_does_not_overwrite_a_match_of_its_glob(tmp_path, capsys):
    path = saved(tmp_path, "q.jsonl", JSONL)
    assert run(["data", f"--input={tmp_path}/*.jsonl", f"--output={path}"]) == 1
    assert "would overwrite the input" in capsys.readouterr().err
    assert path.read_text() == JSONL


def test_reading_json_lines_imports_nothing_heavy(tmp_path):
    arguments = ["data", f"--input={saved(tmp_path, 'q.jsonl', JSONL)}", f"--output={tmp_path / 'out.jsonl'}"]
    code = f"import sys; from boundary_jax.cli.main import run; assert not run({arguments}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"jax", "pyarrow", "tensorflow_datasets", "huggingface_hub"} & set(modules)


def real_pairs(path):
    """Each real layout, read by what is known of that one file."""
    if path.suffix == ".parquet":
        rows = pyarrow.parquet.read_table(path).to_pylist()
    elif path.suffix == ".jsonl":
        rows = read_jsonl(path)
    elif path.suffix == ".json":
        rows = json.loads(path.read_text())
    else:
        rows = list(csv.reader(path.open(newline=""), delimiter="," if "sheet" in path.name else "\t"))
    match path.stem.partition("_"):
        case (_, _, "dpr.qa"):
            return [(question, ast.literal_eval(answers)) for question, answers in rows]
        case (_, _, "sheet"):
            return [(row[0], filter(None, row[4:6])) for row in rows]
        case ("popqa", _, "native"):
            return [(row[15], json.loads(row[16])) for row in rows[1:]]
        case ("triviaqa", _, "native"):
            return [(row["Question"], row["Answer"]["Aliases"]) for row in rows["Data"]]
        case (_, _, "native"):
            return [(row["question"], [row["answer"], *row.get("answer_aliases", [])]) for row in rows]
        case ("mixed", _, _):
            return [(row["question"], [row["reward_model"]["ground_truth"]]) for row in rows]
        case ("all7", _, _):
            return [
                (r["prompt"][0]["content"], r["reward_model"]["ground_truth"].split("<|answer_split|>")) for r in rows
            ]
    return [(row["question"], row.get("golden_answers") or row["answer"]) for row in rows]


def test_every_real_question_file_reads_right_and_reads_back(real_data, tmp_path):
    paths = [path for path in (real_data / "formats").iterdir() if not path.name.startswith("corpus")]
    assert len(paths) >= 19
    for path in paths:
        source = f"{path}#question=1,answer=5+6" if "sheet" in path.name else path
        questions = read_questions(source)
        expected = [(text.strip(), {gold.strip() for gold in golds} - {""}) for text, golds in real_pairs(path)]
        assert [(question.text, set(question.golds)) for question in questions] == expected, path.name
        assert run(["data", f"--input={source}", f"--output={tmp_path / 'out.jsonl'}"]) == 0
        assert read_questions(tmp_path / "out.jsonl") == questions


def test_real_benchmarks_prompts_and_ambiguity(real_data, tmp_path):
    formats = real_data / "formats"
    assert set(Counter(q.source for q in read_questions(formats / "all7_deepresearcher.parquet")).values()) == {7}
    mixed = Counter(question.source for question in read_questions(formats / "mixed_bapo_test.parquet"))
    assert mixed == {"bamboogle": 17, "2wikimultihopqa": 15, "hotpotqa": 8}
    searchr1 = formats / "nq_searchr1.parquet"
    assert pairs(f"{searchr1}#question=prompt,answer=reward_model.ground_truth") == pairs(searchr1)
    with pytest.raises(InputError, match=r"sheet.csv:1: no header .* #question=1,answer=5\+6"):
        read_questions(formats / "bamboogle_sheet.csv")
    for path in (real_data / "qa").iterdir():
        bare = [{"prompt": user(row["question"]), "answer": "a"} for row in read_jsonl(path)]
        prompts = read_questions(write_jsonl(tmp_path / "bare.jsonl", bare))
        assert [question.text for question in prompts] == [question.text for question in read_questions(path)]
