"""This module reads one row as a question. Every layout goes through the same table of field aliases."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from boundary_jax.data.benchmarks import benchmark_in, benchmark_named
from boundary_jax.data.columns import clean, key_of, listed
from boundary_jax.data.instructions import TAGS
from boundary_jax.data.jsonl import DECODER
from boundary_jax.data.tables import TableRow
from boundary_jax.errors import InputError
from boundary_jax.trajectory import Evidence

# The names are ranked by preference. Fields of one rank must agree. A dot goes into an object.
_QUESTIONS = (("question", "questions", "question_text", "query", "problem", "q"), ("extra_info.question",))
_PROMPTS = (("prompt", "messages"), ("input",))
_ANSWERS = (
    ("golden_answers",),
    ("golden_answer", "gold_answers", "gold_answer", "ground_truth", "ground_truths", "reward_model.ground_truth",
     "possible_answers", "correct_answer", "correct_answers", "expected_answer", "reference_answer"),
    ("answers", "answer", "answer(s)", "final_answer"),  # Beside one of the above, this is often a model's answer.
    ("gold", "target", "targets"),
    ("reference", "a"),  # These may be a citation or an option, so they count only where nothing else could.
)  # fmt: skip
_ANSWER_PARTS = ("value", "text", "target", "answer", "aliases")
_ALIASES = ("answer_aliases", "aliases", "alt_ans", "alt_answers", "alternative_answers", "alternate_answers")
_PLURAL = re.compile(r"(?:answers|answer\(s\)|truths|targets|aliases|altans)$")
_OPTIONS = re.compile(r"(?:answer)?(?:choices|options)(?:\.text)?|(?:option|choice|op)[a-j\d]|[b-d]")
_IDS = ("id", "question_id", "qid", "extra_info.index")
_BENCHMARKS = ("data_source", "dataset", "extra_info.source", "source")
_TITLES = (
    "supporting_titles", "supporting_facts", "question_decomposition", "paragraphs", "entity_pages", "s_wiki_title"
)  # fmt: skip
_MARKS = {"unanswerable": True, "is_impossible": True, "answerable": False, "is_answerable": False}
_TRUTH = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
_LIST_OR_OBJECT = re.compile(r"""\s*(?:\[\s*(?:[\[\]{'"\u2018\u2019\u201c]|[-\d., ]+\]\s*$)|\{['"])""")
_SPLIT = "<|answer_split|>"
_NUMBERS = re.compile(r"\s*\[[-\d. ]+,[-\d., ]+\]\s*")
_TOOL_REPLY = re.compile(r"\s*<(?:tool_response|tool_result|information|result|observation)>")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")

ALIASES = {"question": sum(_QUESTIONS + _PROMPTS, ()), "answer": sum(_ANSWERS, ()), "id": _IDS}


class Fields:
    """It finds a row's fields under any spelling of their names. `chosen` holds the user's columns, by role."""

    def __init__(self, record: Mapping[str, Any], where: str, chosen: Mapping[str, tuple[str, ...]]) -> None:
        self._record, self._where, self._chosen = record, where, chosen
        self._by_key: dict[str, list[tuple[str, Any]]] = {}
        inner = [(f"{name}.{key}", v[key]) for name, v in record.items() if isinstance(v, dict) for key in v]
        for name, value in [*record.items(), *inner]:
            if value is not None:
                self._by_key.setdefault(key_of(name), []).append((name, value))

    def question(self) -> tuple[str, str | None]:
        """Returns the text and, if that is a prompt which may hold instructions, the name of its field."""
        for rank in [self._chosen["question"]] if "question" in self._chosen else _QUESTIONS + _PROMPTS:
            found = {name: text for name, value in self._find(rank) if (text := self._question_in(name, value))[0]}
            if len({text for text, _ in found.values()}) > 1:
                raise self._unclear("question", f"{' and '.join(found)} differ, and each could be the question")
            if found:
                return next(iter(found.values()))
        raise self._missing("question", "question")

    def golds(self) -> tuple[str, ...]:
        """Returns the gold answers and then their aliases, or none if the row is marked unanswerable."""
        if self._is_unanswerable():
            return ()
        ranks = [self._chosen["answer"]] if "answer" in self._chosen else _ANSWERS
        found = next(filter(None, map(self._find, ranks)), [])
        lists = {name: self._answers_in(name, value) for name, value in found}
        if not (golds := [gold for answers in lists.values() for gold in answers]):
            raise self._missing("answer", "gold answers")
        if "answer" not in self._chosen:
            if len(set(golds)) > max(len(set(answers)) for answers in lists.values()):
                raise self._unclear("answer", f"{' and '.join(lists)} differ, and each could be the answer")
            self._refuse_doubt(*found[0], golds[0])
            golds += [alias for name, value in self._find(_ALIASES) for alias in self._answers_in(name, value)]
        return tuple(dict.fromkeys(golds))

    def id(self) -> str | None:
        found = self._find(self._chosen.get("id", _IDS))
        if "id" in self._chosen and not found:
            raise self._missing("id", "id")
        return next(filter(None, (_text(value) for _, value in found)), None)

    def benchmark(self) -> str | None:
        """Returns the benchmark that the row names. BAPO's files name it only in a path."""
        if stated := next(filter(None, (_text(value) for _, value in self._find(["benchmark"]))), None):
            return benchmark_named(stated) or stated
        known = (benchmark_in(value) for _, value in self._find(_BENCHMARKS) if isinstance(value, str))
        others = (_text(value) for _, value in self._find(_BENCHMARKS[:2]))
        return next(filter(None, known), None) or next(filter(None, others), None)

    def titles(self) -> tuple[str, ...]:
        for name in _TITLES:
            for _, value in self._find([name, f"metadata.{name}"]):
                if titles := tuple(dict.fromkeys(filter(None, self._titles_in(name, value)))):
                    return titles
        return ()

    def evidence(self) -> tuple[Evidence, ...]:
        """Returns each hop's gold paragraph and queries, from `evidence` or from MuSiQue's decomposition."""
        for _, hops in self._find(["evidence", "question_decomposition", "metadata.question_decomposition"]):
            if isinstance(hops, list) and (found := tuple(filter(None, map(_hop, hops)))):
                return found
        return ()

    def _find(self, names: Sequence[str]) -> list[tuple[str, Any]]:
        return [found for name in names for found in self._by_key.get(key_of(name), ())]

    def _missing(self, role: str, what: str) -> InputError:
        if empty := self._find(self._chosen.get(role, ALIASES[role])):
            advice = "; mark a question that has none with unanswerable: true" if role == "answer" else ""
            return InputError(f"{self._where}: no {what}; {empty[0][0]} is empty{advice}")
        return self._unclear(role, f"no {what} under {'+'.join(self._chosen.get(role, [role]))}")

    def _unclear(self, role: str, cause: str) -> InputError:
        names = listed(name for name, value in self._record.items() if value is not None)
        advice = f"To use one of these, add #{role}=NAME to the file's name"
        return InputError(f"{self._where}: {cause}; the row has {names}. {advice}")

    def _refuse_doubt(self, name: str, value: Any, gold: str) -> None:
        others = set(map(key_of, self._record)) - set(map(key_of, (*ALIASES["question"], *_IDS, *_BENCHMARKS, name)))
        if key_of(name) in _ANSWERS[-1] and (others or "://" in gold):
            raise self._unclear("answer", f"{name} may be a citation or an option, and not the answer")
        options = self._find(list(filter(_OPTIONS.fullmatch, self._by_key)))
        texts = [str(text) for _, part in options for text in (part if isinstance(part, list) else [part])]
        if options and re.fullmatch(r"\(?[A-Ja-j\d]\)?", gold) and (gold not in texts or isinstance(value, int)):
            raise self._unclear("answer", f"{name} seems to be an option's label, so write that option's text in it")

    def _question_in(self, name: str, value: Any) -> tuple[str, str | None]:
        is_prompt = any(key_of(name) in rank for rank in _PROMPTS)
        if is_prompt and isinstance(value, str) and value.lstrip().startswith("[{"):
            value = self._parsed(value)
        if isinstance(value, list) and value and all(isinstance(message, dict) for message in value):
            said = [message.get("content") for message in value if message.get("role") == "user"]
            if len(turns := [turn for turn in said if not _TOOL_REPLY.match(str(turn))]) != 1:
                raise self._unclear("question", f"{name} has {len(turns)} user turns, so give the question a field")
            value, is_prompt = turns[0], True
        if not isinstance(value, str):
            raise InputError(f"{self._where}: no question; {name} must be text, got {value!r:.60}")
        return clean(value), name if is_prompt or (TAGS.search(value) and "Question:" in value) else None

    def _answers_in(self, name: str, value: Any) -> list[str]:
        """Returns a field's answers. Text is one answer, unless it is a table's cell or the field's name is plural."""
        is_plural, is_cell = _PLURAL.search(key_of(name)), isinstance(self._record, TableRow)
        if isinstance(value, str):
            is_numbers = _NUMBERS.fullmatch(value)
            if (is_cell or (is_plural and not is_numbers) or value.startswith('{"target"')) and _LIST_OR_OBJECT.match(
                value
            ):
                value, is_unclear = self._parsed(value), is_numbers and not is_plural
            else:
                is_unclear = is_plural and not {";", "|"}.isdisjoint(value.replace(_SPLIT, ""))
            if is_unclear:
                raise self._unclear("answer", f'{name} may be one answer or several, so write it as ["a", "b"]')
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
            value = value[0]  # Several inner lists would mean that all of them are needed, which no score checks.
        answers = []
        for item in value if isinstance(value, list) else [value]:
            parts = {key_of(str(key)): part for key, part in item.items()} if isinstance(item, dict) else {}
            if not parts.keys().isdisjoint(_ANSWER_PARTS):
                answers += [answer for key in _ANSWER_PARTS for answer in self._answers_in(key, parts.get(key))]
            elif isinstance(item, str | int | float | None) and not isinstance(item, bool):
                answers += [answer.strip() for answer in _text(item).split(_SPLIT)]
            else:
                raise InputError(f"{self._where}: gold answers must be text or a list of texts, got {value!r:.60}")
        return [answer for answer in answers if answer not in ("", "<unk>")]  # TriviaQA's test set hides them so.

    def _titles_in(self, name: str, value: Any) -> Iterator[str]:
        """Yields titles. They come alone, first in pairs, or in objects, which are one per item or parallel lists."""
        value = self._parsed(value)
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                parts = {key_of(str(key)): part for key, part in item.items()}
                title = parts.get("title") or parts.get("supportparagraph")
                if title and (name != "paragraphs" or parts.get("issupporting") is True):
                    yield from self._titles_in("", title) if isinstance(title, list | dict) else [_text(title)]
            elif name not in ("paragraphs", "question_decomposition"):
                yield _text(item[0] if isinstance(item, list) and item else item)

    def _is_unanswerable(self) -> bool:
        for mark, meaning in _MARKS.items():
            for name, value in self._find([mark, f"metadata.{mark}"]):
                word = str(value).strip().lower()
                if word not in (*_TRUTH, "", "nan"):
                    raise InputError(f"{self._where}: {name} must be true or false, got {value!r:.60}")
                if _TRUTH.get(word) == meaning:
                    return True
        return False

    def _parsed(self, value: Any) -> Any:
        """Parses a list or an object that a table holds as text, as written by JSON, Python or NumPy."""
        if not isinstance(value, str) or not _LIST_OR_OBJECT.match(value):
            return value
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            with suppress(json.JSONDecodeError):
                return _valid(DECODER.decode(value))
            # NumPy puts no commas between texts, and Python would join them into one.
            if re.fullmatch(r"\s*\[[\s,]*\]\s*", _QUOTED.sub("", value)):
                return _valid([ast.literal_eval(text) for text in _QUOTED.findall(value)])
            return _valid(ast.literal_eval(value.strip()))
        raise InputError(f"{self._where}: {value!r:.60} begins like a list or an object, but is not a valid one")


def _hop(hop: object) -> Evidence | None:
    match hop:
        case {"support_paragraph": {"paragraph_text": str(text)}, "question": str(query)}:
            return Evidence(text, (query,))
        case {"text": str(text), "queries": list(queries)}:
            return Evidence(text, tuple(map(str, queries)))
        case {"text": str(text)} | str(text):
            return Evidence(text)
    return None


def _valid(value: Any) -> Any:
    json.dumps(value, ensure_ascii=False).encode()  # This raises on half a surrogate pair, and on sets or bytes.
    return value


def _text(value: object) -> str:
    """Returns a value as text. pandas writes a missing value as NaN, and the whole numbers beside it as 1969.0."""
    if isinstance(value, float):
        value = "" if value != value else getattr(value, "written", str(value)).removesuffix(".0")
    return clean(str(value)) if isinstance(value, str | int | float) else ""
