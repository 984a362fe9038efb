"""Tables, as people save them, turned into `x` and `y`, and their rows given to clients."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np

from fedloom.data.encodings import NEWEST, encoding_of
from fedloom.data.examples import Array, Examples, take
from fedloom.data.federation import Federation
from fedloom.data.fills import Encoding, Filled, fills_in
from fedloom.data.labels import as_classes, class_name
from fedloom.data.source import Ids, Source
from fedloom.errors import DataError, SettingError, quoted, warn
from fedloom.partition import ByColumn, Partitioner
from fedloom.readers.memory import InMemory, from_arrays
from fedloom.readers.table import roles
from fedloom.readers.table.encoding import Column, encode, encode_labels, learn_feature
from fedloom.readers.table.notation import two_spellings
from fedloom.readers.table.read import read_sheets
from fedloom.readers.table.replacements import as_replacements, replace_values
from fedloom.readers.table.selection import Selection, as_keys, without_ids
from fedloom.readers.table.sheet import Key, Reading, Sheet, replacing
from fedloom.storage.versioned import VERSION


class _Label(Enum):
    AS_IN_LIKE = "as in like"


def from_table(
    source: object,
    label: Key | Sequence[Key] | _Label | None = _Label.AS_IN_LIKE,
    client: Key | None = None,
    features: Iterable[Key] | None = None,
    partition: Partitioner | None = None,
    like: Federation | Encoding | None = None,
    seed: int = 0,
    *,
    drop: Iterable[Key] = (),
    categorical: Iterable[Key] = (),
    keep: Iterable[Key] = (),
    classes: Iterable[object] | None = None,
    fill: float | None = None,
    header: bool | Sequence[str] | None = None,
    decimal: str | None = None,
    charset: str | Mapping[str, str] | None = None,
    sheet: str | None = None,
    separator: str | None = None,
    skip: int | Iterable[int] | Mapping[str, Any] | None = None,
    labels: Mapping[Any, object] | None = None,
    missing: str | float | Iterable[str | float] = (),
    replace: Mapping[Any, Mapping[Any, object]] | None = None,
    positive: str | float | Iterable[str | float] | None = None,
    time: Key | Sequence[Key] | None = None,
    dates: Iterable[Key | Sequence[Key]] = (),
    date_format: str | None = None,
    embed: Iterable[Key] = (),
) -> Federation:
    """A table's rows as a float64 matrix `x` and labels `y`, held in memory.

    Args:
        source: A CSV, TSV, ARFF, Parquet, Arrow or xlsx file, a DataFrame or an Arrow table. A folder, pattern,
            list or `{id: table}` gives one client a table, all encoded alike.
        label: The column to predict, by name or position. None reads rows that have no label. A list gives `y`
            a column for each, of numbers or of yes and no.
        client: The column that names each row's client.
        features: The columns of `x`. By default all the others but rows' ids, in the table's order. Words
            become one column of zeros and ones for each value.
        partition: Partitions the rows, by `seed`. With neither this nor `client`, a table is the client "all".
        like: The training federation or its `encoding`, whose label, features, codes and fills are used again.
        drop: Columns to leave out, where `features` would have to list all the others.
        categorical: Columns whose values are names even if they look like numbers or ids.
        keep: Columns to carry as text beside `x` and `y`, such as a patient's id for `split_examples`.
        classes: The labels, in the order of their numbers. By default text labels are sorted.
        fill: What stands for a missing number. By default it is the column's mean over the training
            rows, which each split takes anew; NaN leaves the gaps. A `fill` also stands for infinity.
        header: Whether the file has a header, or the names for one that has none. By default it is detected.
        decimal: The decimal mark, "." or ",", for a file whose numbers could be read both ways.
        charset: The text's encoding, if it is not UTF-8 and has no byte-order mark; or `{id: encoding}` for
            some of several tables.
        sheet: The name of the workbook's sheet.
        separator: What stands between values, such as "::", or " " for any spaces. By default it is detected.
        skip: How many rows to pass over at the top; or the numbers of rows to leave out, as errors give them,
            with -1 for the last; or `{id: either}` for some of several tables.
        labels: `{old: new}` for labels to rename or merge. Rows whose label becomes None or "" are left out,
            and the key "" stands for every missing label.
        missing: More ways to write a missing value, such as "unknown" or -999.
        replace: `{column: {old: new}}`, which does for any column what `labels` does for the label.
        positive: The label, or the labels, that count as positive. `y` is 1 for them and 0 for all others.
        time: The column of each row's date or time; or its parts, such as year, month, day and hour. It becomes
            the column "time", for `split_examples(order="time")` and `windows`, and is no feature by default.
        dates: Columns to make features of: the years since 1970, and the place in the year, the week and the day.
            An entry may be a list of parts, as for `time`.
        date_format: How dates are written, as in "%d/%m/%Y", where the table leaves a doubt.
        embed: Columns to number for an embedding. Each becomes an int64 column of its own name, from 1, with 0
            for a value that is missing or new. `encoding["embed"]` lists the values.
    """
    learned = encoding_of(like, "table")
    if isinstance(partition, ByColumn) and client is None and partition.name not in ("x", "y"):
        client, partition = partition.name, None
    if client is not None and partition is not None:
        raise SettingError("client= and partition= each decide whose a row is. Give only one of them.")
    if fill is not None and (not isinstance(fill, numbers.Real) or math.isinf(fill)):
        raise SettingError(f"fill must be a number or NaN, or None for the column's mean, not {fill!r}.")
    is_implied = isinstance(label, _Label)
    if isinstance(label, _Label):
        if learned is None:
            raise SettingError("Name the column to predict with label=, or pass label=None if there is none.")
        label = learned["label"]
    keys, listed = as_keys(label), None if features is None else as_keys(features)
    label, several = (keys[0], []) if len(keys) == 1 else (None, keys)
    dated, embedded = list(map(as_keys, [dates] if isinstance(dates, str | int) else dates)), as_keys(embed)
    if learned is not None:
        dated, embedded = (
            [f["columns"] for f in learned["features"] if "date" in f],
            list(learned.get("embed", ())),
        )
    reserved = [*several, *as_keys(time), *(key for parts in dated for key in parts), *embedded]
    chosen = Selection(
        label, client, listed, as_keys(drop), as_keys(categorical), as_keys(keep), learned, reserved
    )
    if (positive is not None and (label is None or classes is not None)) or (several and classes is not None):
        raise SettingError(
            "positive= and classes= are each for one column of labels. Give label= and one of them."
        )
    named, replacements = as_classes(classes), as_replacements(keys, labels, replace)
    by_mean, gap_words = learned["fills_by_mean"] if learned else fill is None, _gap_words(missing, learned)

    as_text = chosen.text_columns(bool(named) or positive is not None)
    as_text = None if as_text is None else [*as_text, *replacements, *(learned or {}).get("replace", ())]
    reading = Reading(
        header=header,
        decimal=decimal,
        sheet=sheet,
        names=chosen.names(),
        as_text=as_text,
        separator=separator,
        label=label,
        missing=gap_words,
        infinity_is_missing=not by_mean,
    )
    sheets = chosen.align(read_sheets(source, reading, skip, charset))
    first = next(iter(sheets.values()))
    if is_implied and isinstance(label, str) and not first.has(label):
        raise first.error(f" has no column {quoted(label)}. If it has no labels, pass label=None.")
    if learned is not None and label is None:
        roles.refuse_shifted(learned, list(sheets.values()))
    if positive is not None and label is not None and learned is None:
        column = Column.find(label, list(sheets.values()))
        own = [key for key in replacements if first.name(key) == column.name]
        renamed = {old: new for key in own for old, new in replacements.pop(key).items()}
        replacements[label], named = roles.as_two_classes(column, positive, renamed)
    whole = sum(len(table.rows) for table in sheets.values())
    sheets, new_values = replace_values(sheets, replacements, chosen, list(map(first.name, several)))
    tables = list(sheets.values())
    if not any(len(table.rows) for table in tables):
        raise DataError(f"{first.where} has no rows of data.")

    columns, declared = chosen.feature_columns(tables), chosen.declared(tables[0])
    if learned is not None:
        _refuse_changes(learned, named, fill)
        named = learned["classes"]
    others: Examples = {}
    target = None if label is None else Column.find(label, tables)
    if target is not None:
        is_declared = target.name in declared
        others["y"], named = encode_labels(target, named, declared=is_declared, is_learned=bool(learned))
    if learned is None:
        columns = without_ids(columns, declared, others.get("y")) if listed is None else columns
        pairs = [learn_feature(column, declared=column.name in declared, fill=fill) for column in columns]
        pairs += [pair for parts in dated for pair in roles.date_features(parts, tables, date_format, fill)]
        encoded, values = [feature for feature, _ in pairs], [numbers for _, numbers in pairs]
        columns = [*columns, *(Column.find(feature["name"], tables) for feature in encoded[len(columns) :])]
        numbered = dict(roles.learn_ids(key, tables) for key in embedded)
    else:
        encoded, numbered = learned["features"], learned.get("embed", {})
        parts = roles.learned_dates(encoded, tables, date_format)
        values = [
            parts[at]
            if at in parts
            else column.numbers(feature.get("unit", ""))
            if "fill" in feature
            else None
            for at, (column, feature) in enumerate(zip(columns, encoded, strict=True))
        ]
    if not (columns or numbered or learned or time is not None):
        raise first.error(" has no column left for features.")
    if named is None and "y" in others:
        _refuse_sums(tables, [others["y"], *(column for column in values if column is not None)])
    if several:
        if used := [c.name for c in columns if c.name in map(first.name, several)]:
            raise SettingError(f"The label {quoted(used[0])} is among features=. Take it out.")
        others["y"] = roles.several_labels(several, tables, are_flags=(learned or {}).get("multi_label"))
    others |= _as_text(chosen.kept, tables) | roles.id_columns(numbered, tables)
    others |= roles.time_column(as_keys(time), tables, date_format) if time is not None else {}

    ids, sizes, order = Ids(sheets), [len(table.rows) for table in tables], None
    if client is not None:
        ids, sizes, order = _by_column(Column.find(client, tables), declared)
    x, gaps = (
        encode(encoded, columns, values, order, by_mean=by_mean)
        if columns
        else (np.zeros((sum(sizes), 0)), "")
    )
    examples = {"x": x, **(others if order is None else take(others, order))}
    if partition is None:
        rows: Source = InMemory(ids, examples, sizes)
    else:
        rows = from_arrays(examples, partition, seed).source
    rows.has_holes |= sum(sizes) < whole
    encoding = learned or {
        "kind": "table",
        "version": NEWEST if several or dated or numbered else VERSION,
        "label": list(map(first.name, several)) or (None if target is None else target.name),
        "classes": named,
        "features": encoded,
        "fills_by_mean": by_mean,
        "names": list(first.names),
        "has_header": first.has_header and not isinstance(first.reading.header, Sequence),
        **({"missing": gap_words} if gap_words else {}),
        **({"embed": numbered} if numbered else {}),
        **({"multi_label": others["y"].dtype.kind == "i"} if several else {}),
        **({"replace": new_values} if new_values else {}),
    }
    if gaps and by_mean:
        warn(f"Missing values in {gaps} are filled with the training rows' mean. Pass fill= for a constant.")
        rows = Filled(rows, fills_in(encoding), own=learned is None)
    return Federation(rows, classes=named, encoding=encoding)


def _gap_words(missing: Any, learned: Encoding | None) -> list[str]:
    given = [missing] if isinstance(missing, str | numbers.Real) else missing
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise SettingError(
            f'missing must list values, as in ["unknown", -999], not {missing!r}. For one column, use replace=.'
        )
    words = {class_name(word).strip().lower() for word in given}
    return sorted(words.union((learned or {}).get("missing", ())))


def _refuse_changes(learned: Encoding, classes: list[str] | None, fill: float | None) -> None:
    fills = [feature["fill"] for feature in learned["features"] if "fill" in feature]
    if fill is not None and any(used != (None if math.isnan(fill) else fill) for used in fills):
        raise SettingError("fill= differs from what like= was read with. Leave it out.")
    if classes is not None and classes != learned["classes"]:
        raise SettingError("classes= differs from what like= was read with. Leave it out.")


def _refuse_sums(tables: Sequence[Sheet], columns: Sequence[Array]) -> None:
    """A last row that is the sum of the others, in the label and every column of numbers."""

    def ends_in_sum(values: Array) -> bool:
        return math.isclose(values[-1], np.nansum(values[:-1], dtype=float), rel_tol=1e-6)

    end = 0
    for table in tables:
        rows = slice(end, end := end + len(table.rows))
        is_long = len(columns) > 1 and np.count_nonzero(columns[0][rows]) > 3
        if is_long and table.reading.doubts_rows and all(ends_in_sum(column[rows]) for column in columns):
            raise table.no_example_error([-1], "holds the sums of the other rows, as a row of totals does")


def _as_text(keys: Sequence[Key], tables: Sequence[Sheet]) -> Examples:
    kept = {}
    for key in keys:
        column = Column.find(key, tables)
        name = key if isinstance(key, str) else column.name
        if name in ("x", "y"):
            raise SettingError(
                f"keep= cannot hold a column {quoted(name)}: that name is taken. "
                "Rename it with header=[...] and skip=1."
            )
        words, rows = column.words(numerals=False)
        if len(tables) > 1:
            # One table may have 7.0 for another's 7, and a split by this column has to see that they are one.
            whole = set(words)
            words = [word[:-2] if word.endswith(".0") and word[:-2] in whole else word for word in words]
        kept[name] = np.array(words, object)[rows]
    return kept


def _by_column(column: Column, declared: set[str]) -> tuple[Ids, list[int], Array]:
    """The clients, their sizes, and the rows in their order."""
    ids, owners = column.words(numerals=False)
    if "" in ids:
        sheet, row, position = column.locate(int(np.argmax(owners == ids.index(""))))
        raise DataError(
            f"{sheet.at(row, position)}: the client is missing. Leave out all such rows with "
            f"{replacing(column.name, '', None)}, or give them a client in place of None."
        )
    if column.name not in declared and (pair := two_spellings(ids, are_ids=True)):
        raise DataError(
            f"{column.at(int(np.argmax(owners == ids.index(pair[0]))))}: the client {quoted(pair[0])} is spelled "
            f"{quoted(pair[1])} elsewhere. Make them one with {replacing(column.name, *pair)} or, if they are "
            "two, list the column in categorical=."
        )
    return Ids(ids), np.bincount(owners).tolist(), np.argsort(owners, kind="stable")
