"""Rows come in the same order, as the same tokens, however they were tokenised."""

from functools import partial

import pytest
import tiny

from burnish.data import order, tally
from burnish.data.order import Batches
from burnish.data.survey import SURVEY, SurveyFile
from burnish.data.targets import ReplyEncoder, encode_replies
from burnish.data.template import Template

RECORDS = [{"prompt": "x" * 80 if n % 7 == 0 else f"Q{n}", "completion": "7" * n} for n in range(1, 41)]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name, value in {"_ALWAYS_ENCODED": 20, "_WORTH_REMEMBERING": 20, "_CHUNK": 8}.items():
        monkeypatch.setattr(order, name, value)


@pytest.fixture
def start(tmp_path):
    """Starts a run's batches. Gives them, the warnings, and the number of rows that were tokenised."""

    def start(records=RECORDS, draws=None, max_length=48, template=tiny.CHATML):
        config = tiny.config(method="sft", max_length=max_length)
        template, said, seen = Template(tiny.tokenizer(template), config.data), tiny.Reporter(), []

        def encode(row, counts):
            seen.append(row)
            return encode_replies(template, max_length, row, counts)

        file = SurveyFile(tmp_path / SURVEY, template, max_length)
        batches = Batches(tiny.rows(records, "sft"), encode, 0, draws, said, file)
        batches.remember()
        return batches, [sentence for sentence in said if sentence.startswith("warning")], len(seen)

    return start


@pytest.mark.parametrize("draws", [None, 25])
def test_tokenising_in_batches_changes_nothing_and_shows_progress(draws, monkeypatch):
    monkeypatch.setattr(tally, "_SECONDS_BETWEEN_NOTES", 0)
    template, results = Template(tiny.tokenizer(), tiny.config().data), []
    for encode in (ReplyEncoder(template, 48), partial(encode_replies, template, 48)):
        batches = Batches(tiny.rows(RECORDS, "sft"), encode, 0, draws, said := tiny.Reporter())
        results.append((batches.take(0, 80), batches.size, said))
    assert results[0] == results[1]
    assert f"Tokenised {draws or 35} of {draws or 40} training rows." in said


@pytest.mark.parametrize("draws", [None, 25])
def test_a_resume_tokenises_rows_only_as_they_come_up(start, draws):
    first, warnings, _ = start(draws=draws)
    again, repeated, tokenised = start(draws=draws)
    assert (tokenised, len(warnings), repeated) == (1, 2, warnings)
    assert (again.size, again.first, again.take(3, 20)) == (first.size, first.first, first.take(3, 20))


@pytest.mark.parametrize(
    "change", [{"records": RECORDS[::-1]}, {"max_length": 200}, {"template": f"Hi {tiny.CHATML}"}]
)
def test_what_was_found_for_other_rows_or_settings_is_not_used(start, change):
    start()
    assert start(**change)[2] == 40


def test_a_damaged_file_is_not_used(start, tmp_path):
    start()
    text = (tmp_path / SURVEY).read_text()
    for damaged in (text[:-9], "[]", text.replace("[6, ", "[")):
        (tmp_path / SURVEY).write_text(damaged)
        assert start()[2] == 40
