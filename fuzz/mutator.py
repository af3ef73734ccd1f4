"""Mutations aimed at sizes, settings and names. Most of a model file is weights, where blind ones change nothing."""

import random
import re
import struct
from collections import defaultdict
from collections.abc import Sequence

import atheris

_SIZES = (0, 0, 1, 1, 2, 3, 4, 5, 7, 33, -1, -1, -2, -5, 1000, 65536, 10**6, 10**8, 2**31 - 1, -(2**31))
_REALS = (*_SIZES, 0.5, 1e-30, 2**32, 2**63, 1e30, float("inf"), float("nan"))
_LITERALS = (*map(str, _REALS), "", "None", "null", "true", "[]", "()", "{}", '""', "1,1", "[[1]]", "\\ud800")

_NUMBER = re.compile(rb"(?<=[ \"(\[,=\n])-?\d+(?:\.\d+)?(?=[ \"\r\n)\],}])")
_WORD = re.compile(rb"[A-Za-z_][\w.]{2,}")
_INT32 = re.compile(rb"[^\0]\0\0\0|\xff{4}|\0{4}(?=[^\0]\0\0\0)")
_DOUBLE = re.compile(rb"\0{5}..[\x3f\x40\xbf\xc0]|(?<=\x01\0\0\0)\0{8}", re.DOTALL)
_SMALL_BYTE = re.compile(rb"(?<=[\0-\x30])[\0-\x20](?=[\0-\x7f]{2})")
_LINE = re.compile(rb"(?<=\n)[ -~]+\n")


class Mutator:
    def __init__(self, seeds: Sequence[bytes]) -> None:
        self._words = sorted({word for seed in seeds for word in _WORD.findall(seed)})
        self._lines = sorted({line for seed in seeds for line in _LINE.findall(seed)})
        # Binary formats state a name's length before it.
        self._words_by_length = defaultdict(list)
        for word in self._words:
            self._words_by_length[len(word)].append(word)

    def __call__(self, data: bytes, max_size: int, seed: int) -> bytes:
        rng = random.Random(seed)
        pick = rng.choice
        edits = [
            (_NUMBER, lambda _: pick(_LITERALS).encode()),
            (_NUMBER, lambda _: b"%d" % pick(_SIZES)),
            (_WORD, lambda old: pick(self._words_by_length[len(old)] or [old])),
            (_WORD, lambda old: pick(self._words or [old])),
            (_INT32, lambda _: struct.pack("<i", pick(_SIZES))),
            (_DOUBLE, lambda _: struct.pack("<d", pick(_REALS))),
            (_SMALL_BYTE, lambda _: bytes([pick([0, 1, 2, 127, rng.randrange(32)])])),
            (_LINE, lambda old: pick([b"", old * 2, old + pick(self._lines or [b""])])),
        ]
        if rng.random() < 0.75:
            for pattern, replacement in rng.sample(edits, len(edits)):
                if matches := list(pattern.finditer(data)):
                    match = pick(matches)
                    return (data[: match.start()] + replacement(match[0]) + data[match.end() :])[:max_size]
        return atheris.Mutate(data, max_size)
