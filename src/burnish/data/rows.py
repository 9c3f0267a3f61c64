"""Loads a source into checked rows, and says what it found."""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.config.mixtures import Source
from burnish.config.schema import DataConfig, HubSource
from burnish.config.stored import CONFIG
from burnish.config.yaml_files import RUN_KEY, read_yaml
from burnish.data.csv_rows import with_whole_answer
from burnish.data.earlier_files import earlier_files
from burnish.data.feedback import read_label
from burnish.data.limits import MAX_CHARACTERS, check_depth, too_large
from burnish.data.marks import Marks, unsupported
from burnish.data.messages import about_media
from burnish.data.prompt_cells import Kind
from burnish.data.request import Records, listed
from burnish.data.row import Row
from burnish.data.shapes import Reading, known_columns
from burnish.data.sources import read_source
from burnish.data.spool import Spool
from burnish.data.tally import Dropped, Pace, Reporter, Silent, Tally
from burnish.errors import InputError, counted
from burnish.plugins import split_reference

ROLES = {"train": "training rows", "eval": "held-out rows"}

_LONG_SYSTEM = 200  # characters
_ENCODER = json.JSONEncoder(
    default=lambda value: str(value) if isinstance(value, Decimal) else type(value).__name__,
    ensure_ascii=False,
    skipkeys=True,
)


@dataclass(frozen=True)
class Share:
    """One of several sources."""

    name: str
    weight: float | None  # None if no source has one, so that every row counts alike
    span: range  # of its rows in the store


@dataclass(frozen=True)
class Rows:
    store: list[Row] | Spool[Row]  # a list where the user's own objects are in the rows
    indices: NDArray[np.int64]  # into the store
    keys: NDArray[np.uint64]  # equal for rows that ask the same thing
    fingerprint: str  # by content and order, wherever it is stored
    wants_chat: bool  # some row is meant for an assistant
    unread: tuple[str, ...]  # the columns that no shape, template, mapping or environment took
    all_keys: NDArray[np.uint64]  # those that `eval_split` counts, such as of rows marked as unwanted
    shares: tuple[Share, ...] = ()

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Row:
        return self.store[int(self.indices[index])]

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def where(self, wanted: NDArray[np.bool_]) -> "Rows":
        keys = self.keys[wanted]
        return replace(
            self, indices=self.indices[wanted], keys=keys, all_keys=keys, fingerprint=self._digest(wanted)
        )

    def of_source(self, share: Share) -> "Rows":
        return self.where((self.indices >= share.span.start) & (self.indices < share.span.stop))

    def border(self, size: float) -> np.uint64:
        """The key below which lie this many different prompts or, under 1, this share of them."""
        prompts = np.unique(self.all_keys)  # sorted by hash, which is as good as a shuffle
        count = int(size) if size >= 1 else max(1, round(size * len(prompts)))
        if count >= len(prompts):
            raise InputError(
                f"data.eval_split would hold out {count:,} of {len(prompts):,} different prompts, and leave "
                "none to train on. Lower it."
            )
        return np.uint64(prompts[count])

    def parted(self, border: np.uint64) -> tuple["Rows", "Rows"]:
        """The rows whose keys are at least `border`, and the others. Marks change neither fingerprint."""
        above, all_above = self.keys >= border, self.all_keys >= border
        return (
            replace(self.where(above), fingerprint=self._digest(all_above)),
            replace(self.where(~above), fingerprint=self._digest(~all_above)),
        )

    def _digest(self, wanted: NDArray[np.bool_]) -> str:
        return hashlib.sha256(self.fingerprint.encode() + wanted.tobytes()).hexdigest()[:16]


@dataclass(frozen=True)
class RowUse:
    """What the rows are read for.

    `with_questions` gives each row of an SFT or DPO run a `question`, for rewards to score answers to. That
    is a prompt, as in GRPO: all that comes before the last reply, or the first half of running text. Its
    `answer` is the row's own, or else the completion template, or else that reply (the chosen one).
    """

    kind: Kind
    environment: Any = None  # the `use` of the environment, if there is one
    begun: Path | None = None  # the folder of a run that has begun, and must be able to go on
    with_questions: bool = False
    with_labels: bool = False


def load_rows(data: DataConfig, use: RowUse, role: str, reporter: Reporter) -> Rows:
    """The rows of `data.train` or `data.eval`."""
    source = getattr(data, role)
    if isinstance(source, tuple):
        return _load_several(data, use, role, reporter, source)
    earlier = _as_first_read(data, use, reporter) if role == "train" else None
    return earlier or _load(data, use, role, reporter, [source], _store_for([source]))


def ready_rows(rows: Iterable[Row], holds_objects: bool) -> Rows:
    """Rows that have been read elsewhere."""
    store: list[Row] | Spool[Row] = [] if holds_objects else Spool()
    found, wants_chat = array("Q"), False

    def stored() -> Iterator[Row]:
        nonlocal wants_chat
        for row in rows:
            store.append(row)
            found.append(prompt_key(row))
            wants_chat |= bool(row.chat)
            yield row

    digest, keys = fingerprint(stored()), np.array(found, np.uint64)
    return Rows(store, np.arange(len(keys)), keys, digest, wants_chat, (), keys)


def each_source(data: DataConfig, role: str) -> list[DataConfig]:
    """For each source of `data.train` or `data.eval`, the settings that name it alone and apply to it."""
    if not isinstance(sources := getattr(data, role), tuple):
        return [data]
    hubs = (s.hub and HubSource(**s.model_dump(include=set(HubSource.model_fields))) for s in sources)
    return [
        data.model_copy(update={role: source.path or hub, **source.own_settings})
        for source, hub in zip(sources, hubs, strict=True)
    ]


def _load_several(
    data: DataConfig, use: RowUse, role: str, reporter: Reporter, sources: tuple[Source, ...]
) -> Rows:
    """Each row is there once, whatever the weights, so that none can be both held out and repeated."""
    store = _store_for([source.path for source in sources])
    is_weighted = any(source.weight is not None for source in sources)
    parts, shares, identity, files = [], [], [], dict[str, str]()
    for number, (source, own) in enumerate(zip(sources, each_source(data, role), strict=True)):
        start = len(store)
        parts.append(
            _load(own, use, role, reporter, [getattr(own, role)], store, f"data.{role}.{number}", files)
        )
        weight = (1.0 if source.weight is None else source.weight) if is_weighted else None
        shares.append(Share(source.name, weight, range(start, len(store))))
        # A run may resume with its files elsewhere, so all else in an entry must be in the fingerprint.
        identity.append([parts[-1].fingerprint, weight, source.own_settings | {"encoding": None}])
    return Rows(
        store,
        np.concatenate([part.indices for part in parts]),
        np.concatenate([part.keys for part in parts]),
        hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16],
        any(part.wants_chat for part in parts),
        tuple(dict.fromkeys(name for part in parts for name in part.unread)),
        np.concatenate([part.all_keys for part in parts]),
        tuple(shares),
    )


def _as_first_read(data: DataConfig, use: RowUse, reporter: Reporter) -> Rows | None:
    """The rows of a run that began when other files of its folder or pattern were read."""
    source = data.train
    if not (isinstance(source, str) and use.begun and (files := earlier_files(source))):
        return None
    try:
        saved = read_yaml(use.begun / CONFIG)
        rows = _load(data, use, "train", Silent(), list(map(str, files)), Spool())
        size = saved["data"].get("eval_split")
        trained = rows.parted(rows.border(size))[0] if size else rows
        if trained.fingerprint != saved[RUN_KEY]["data"]:
            return None
    except (InputError, LookupError):
        return None
    reporter.warn(
        f"This run began with {listed([file.name for file in files])} in {source}, and keeps to those files, "
        "even any that is named as held out. A new run would choose others: for that, set a new output."
    )
    return rows


def _load(
    data: DataConfig,
    use: RowUse,
    role: str,
    reporter: Reporter,
    parts: list[Any],
    store: list[Row] | Spool[Row],
    setting: str = "",
    files: dict[str, str] | None = None,
) -> Rows:
    """Adds the rows of one source to the `store`. `setting` is its key, if it is one of several."""
    source, kind, start, setting = getattr(data, role), use.kind, len(store), setting or f"data.{role}"
    has_replies, has_tasks = kind != "prompts", use.environment not in (None, "tools")
    keys, digest, tally, pace = array("Q"), hashlib.sha256(), Tally(), Pace(reporter)
    marks, objections = Marks(has_replies, role == "train"), _Objections(bool(use.begun), reporter)
    split_keys, is_split_otherwise = array("Q"), data.split_as not in (None, "tasks" if has_tasks else kind)
    shapes: Counter[tuple[str, ...]] = Counter()
    spare: dict[str, Any] = {}
    total, wants_chat, unlearned = 0, False, ""
    known, note = known_columns(data), lambda message: reporter.note(message, "dim")
    records = (read_source(part, role, known, note, reporter.warn, data.encoding) for part in parts)
    for place, record in _told_apart(chain.from_iterable(records), setting, {} if files is None else files):
        total += 1
        pace.note(f"Read {total:,} {ROLES[role]}.")
        graded = with_whole_answer(checked_record(record, place))  # as rewards and fingerprints take it
        reading = for_rewards = Reading(place, graded, kind, data)
        content = _content(reading.columns)
        if len(content) > MAX_CHARACTERS:
            too_large(place)
        digest.update(content.encode(errors="surrogatepass"))
        if has_replies and graded is not record:  # text that is trained on stays as written
            reading = Reading(place, record, kind, data)
        try:
            row = tally.attempt(reading.episode_row if has_tasks else reading.row, place=place)
        except InputError:  # for a row of tokens, the objection says more than "it has no prompt"
            objections.add(unsupported(place, reading.spare(), has_replies) if not reading.used else ())
            raise
        key = _split_key(place, graded, data, content) if is_split_otherwise else None
        if key is not None:
            split_keys.append(key)
        if row is None:
            continue
        if use.with_labels:
            row = replace(row, is_desirable=read_label(reading, row))
        spare |= (others := reading.spare())
        if has_tasks:
            row = replace(row, situation=content)
        else:
            objections.add(unsupported(place, others, has_replies))
            marks.read(len(keys), place, others)
        objections.add(reading.objections if has_replies else about_media(reading.objections))
        if has_replies:
            unlearned = unlearned or reading.unlearned_labels()
            row = replace(row, columns={})  # only rewards read the columns
        for event in dict.fromkeys(reading.events):
            tally.add(event, place)
        shapes[reading.form, *reading.used] += 1
        keys.append(prompt_key(row) if key is None else key)
        is_asked = use.with_questions and row.is_desirable is not False  # a bad reply is no reference
        store.append(replace(row, question=for_rewards.as_prompt(row)) if is_asked else row)
        wants_chat |= bool(row.chat or use.environment)

    wanted, doubts = marks.settle(len(keys), tally)
    objections.add(f"{doubt}\n{unlearned}".strip() for doubt in doubts)
    sentences = tally.sentences(total, ROLES[role])
    if not wanted.any():
        name = source if isinstance(source, str) else setting
        problem = f"has no usable rows: {' '.join(sentences)}" if total else "has no rows."
        raise InputError(f"{name} {problem} Give {setting} at least one.")
    used = marks.taken.union(*(columns for _, *columns in shapes))
    unread = tuple(name for name in spare if name not in used)
    reporter.note(_recognised(shapes, unread if has_replies else (), setting), "dim")
    for sentence in filter(None, [*sentences, unlearned if role == "train" else ""]):
        reporter.warn(sentence)
    return Rows(
        store,
        start + np.flatnonzero(wanted),
        np.array(keys, np.uint64)[wanted],
        digest.hexdigest()[:16],
        wants_chat,
        unread,
        np.array(split_keys if is_split_otherwise else keys, np.uint64),
    )


def _told_apart(records: Records, setting: str, files: dict[str, str]) -> Records:
    """Evaluation knows a row by its place, so no two may have the same, even if they share a line or a file.

    `files` has the source that first read each file.
    """
    for place, same in groupby(records, itemgetter(0)):
        is_first = files.setdefault(place.rpartition(", ")[0], setting) == setting
        for number, (_, record) in enumerate(same, 1):
            yield place + f", row {number}" * (number > 1) + f" ({setting})" * (not is_first), record


def _split_key(place: str, record: Mapping[str, Any], data: DataConfig, content: str) -> int | None:
    """The key of a record for the method that `data.split_as` stands for. None if that method drops it."""
    assert data.split_as
    reading = Reading(place, record, "prompts" if data.split_as == "tasks" else data.split_as, data, True)
    try:
        is_task = data.split_as == "tasks"
        return prompt_key(replace(reading.episode_row(), situation=content) if is_task else reading.row())
    except Dropped:
        return None


class _Objections:
    """Refuses rows that ask for what cannot be done.

    A run that has already trained is only warned, since other rows would keep it from resuming.
    """

    def __init__(self, has_trained: bool, reporter: Reporter) -> None:
        self._has_trained, self._reporter, self._has_warned = has_trained, reporter, False

    def add(self, objections: Iterable[str]) -> None:
        for objection in objections:
            if not self._has_trained:
                raise InputError(objection)
            if not self._has_warned:
                self._reporter.warn(f"{objection} This run has already begun, so it ignores that.")
            self._has_warned = True


def fingerprint(rows: Iterable[Row]) -> str:
    """Identifies a selection of rows by content and order."""
    digest = hashlib.sha256()
    for row in rows:
        content = _ENCODER.encode([row.prompt, row.replies, row.system, row.tools]) + _content(row.columns)
        if row.template_options or row.reasoning:
            content += _ENCODER.encode([row.template_options, row.reasoning])
        content += "" if row.is_desirable is None else str(row.is_desirable)
        digest.update((content + (str(row.tokens) if row.tokens else "")).encode(errors="surrogatepass"))
    return digest.hexdigest()[:16]


def _store_for(sources: list[Any]) -> list[Row] | Spool[Row]:
    holds_objects = (isinstance(s, list) or (isinstance(s, str) and split_reference(s)) for s in sources)
    return [] if any(holds_objects) else Spool()


def checked_record(record: Any, place: str) -> Mapping[str, Any]:
    if not isinstance(record, Mapping):
        raise InputError(
            f'{place} is a {type(record).__name__}. Give one object per row, like {{"prompt": "..."}}.'
        )
    check_depth(record.values(), place)
    return record


def _content(columns: Mapping[str, Any]) -> str:
    return _ENCODER.encode(sorted(columns.items()))


def prompt_key(row: Row) -> int:
    """Equal for rows that ask the same thing, whatever their case and spacing. A conversation is known by
    what comes before its first reply, since every later turn of it is trained on too.

    A system message is set aside, unless it is long enough to be the matter itself, such as a document.
    """
    said = " ".join(message["content"] for message in row.messages if message["role"] != "system")
    system = row.system or "".join(m["content"] for m in row.messages if m["role"] == "system")
    text = f"{system} {said}" if len(system) > max(len(said), _LONG_SYSTEM) else said
    text = (" ".join(text.lower().split()) or str(row.replies)) + row.situation
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest())


def _recognised(shapes: Counter[tuple[str, ...]], unread: Iterable[str], setting: str) -> str:
    parts = [
        f"{counted(count, 'row')} of {' / '.join(dict.fromkeys(columns))} ({form})"
        for (form, *columns), count in shapes.most_common(4)
    ]
    others = ", and other shapes" if len(shapes) > 4 else ""
    rest = ", ".join(unread)
    return f"{setting}: {', '.join(parts)}{others}." + (f" Not used: {rest}." if rest else "")
