"""Criteo's click logs: on each line a label, 13 whole numbers and 26 categories, with tabs between. Any but the
label may be empty."""

import codecs
from pathlib import Path

import numpy as np
import tensorflow as tf

NUMBERS = 13
CATEGORIES = 26
_LINE = rf"[01](\t(-?\d{{1,18}})?){{{NUMBERS}}}(\t[^\t]*){{{CATEGORIES}}}"
#: The index has the offset of one line in this many.
_STRIDE = 256


class File:
    """Reads any range of a file's lines, on whichever task runs `read`. That task must see the same file."""

    def __init__(self, path: Path) -> None:
        self.path = str(path.resolve())
        self.lines = 0
        with path.open("rb") as file:
            head = file.read(3)
            if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\x1f\x8b"):
                raise SystemExit(f"{path} is compressed or in UTF-16: save it as plain UTF-8")
            self._offsets = [file.seek(3 if head == codecs.BOM_UTF8 else 0)]
            is_open = False
            while chunk := file.read(1 << 24):
                ends = np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n")) + file.tell() - len(chunk) + 1
                self._offsets += ends[(-self.lines - 1) % _STRIDE :: _STRIDE].tolist()
                self.lines += len(ends)
                is_open = not chunk.endswith(b"\n")
            self.lines += is_open
            self._size = file.tell()
        self._offsets.append(self._size)
        if not self.lines:
            raise SystemExit(f"{path} is empty: generate.py writes data to try")

    def locate(self, start: int, stop: int) -> tuple[int, int, int, int]:
        """The arguments of `read` for the lines from `start` up to `stop`, which count from 0."""
        return start, stop, self._offsets[start // _STRIDE], self._offsets[-(-stop // _STRIDE)]

    def read(self, start: tf.Tensor, stop: tf.Tensor, begin: tf.Tensor, end: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The index, label, numbers and categories of each line that is not blank."""
        block = tf.data.FixedLengthRecordDataset(self.path, end - begin, begin, self._size - end).get_single_element()
        lines = tf.strings.split([block], "\n").values[start % _STRIDE :][: stop - start]
        lines = tf.strings.regex_replace(lines, r"[ \r]+$", "")
        indices = tf.range(start, stop)
        indices = indices[lines != ""]
        lines = lines[lines != ""]

        bad = indices[~tf.strings.regex_full_match(lines, _LINE)]
        advice = f": expected a label of 0 or 1, {NUMBERS} whole numbers and {CATEGORIES} categories, with tabs between"
        complaint = tf.strings.join([self.path, ", line ", tf.as_string(tf.reduce_min(bad + 1)), advice])
        with tf.control_dependencies([tf.debugging.Assert(tf.size(bad) == 0, [complaint])]):
            defaults = [[0.0]] * (1 + NUMBERS) + [[""]] * CATEGORIES
            label, *fields = tf.io.decode_csv(tf.identity(lines), defaults, "\t", use_quote_delim=False)
        return indices, label, tf.stack(fields[:NUMBERS], 1), tf.stack(fields[NUMBERS:], 1)
