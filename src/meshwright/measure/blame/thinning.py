"""Dropping a dump's old, finished calls from its bytes, since to unpickle them takes far longer.

A compiled loop walks the pickle's opcodes and builds no object. What it keeps is still read by the
unpickler that loads no class, and a pickle with any opcode that it does not know is kept whole.
"""

import numba
import numpy as np
from numpy.typing import NDArray

from meshwright.measure.blame.snapshots import HISTORY

_MARK, _STOP, _EMPTY_DICT, _SETITEMS, _APPENDS, _TUPLE, _TRUE = b"(.}uet\x88"
_TEXT, _LONG, _PUT, _LONG_PUT, _GET, _LONG_GET = b"X\x8aqrhj"
_ARGUMENT_BYTES = np.full(256, -1, np.int64)
for _size, _codes in enumerate((b"(.}])uetasN\x85\x86\x87\x88\x89", b"\x80\x8aKqh", b"M")):
    _ARGUMENT_BYTES[list(_codes)] = _size
_ARGUMENT_BYTES[list(b"JXrj")], _ARGUMENT_BYTES[ord("G")] = 4, 8

_WORDS = np.frombuffer(b"entries|process_group|is_p2p|completed", np.uint8)
_ENTRIES, _GROUP, _IS_P2P, _COMPLETED = 1, 2, 3, 4
# The columns of the table of calls, and of the pickle's memo.
_START, _END, _KIND, _NEEDED = range(4)
_ORIGIN, _WORD, _CALL = range(3)
_LEAST_CALL_BYTES, _LEAST_MEMO_BYTES = 32, 8
Bytes = NDArray[np.uint8]
Table = NDArray[np.int32]


def without_old_calls(data: bytes) -> bytes:
    """Return a pickle that gives the same snapshot as `data`, and lacks most of its calls."""
    calls = _find_calls(np.frombuffer(data, np.uint8))
    kept = calls[:, _NEEDED] > 0
    kept[-HISTORY:] = True
    kept[len(calls) - 1 - np.unique(calls[::-1, _KIND], return_index=True)[1]] = True
    dropped = calls[~kept]
    starts = np.concatenate([[0], dropped[:, _END]])
    ends = np.concatenate([dropped[:, _START], [len(data)]])
    filled = ends > starts
    spans = zip(starts[filled].tolist(), ends[filled].tolist(), strict=True)
    return b"".join([data[start:end] for start, end in spans])


@numba.njit  # type: ignore[untyped-decorator]
def _word(data: Bytes, start: int, size: int) -> int:
    """Return which of the words a text is, counting from 1, or 0 if it is none of them."""
    for number, first, length in ((1, 0, 7), (2, 8, 13), (3, 22, 6), (4, 29, 9)):
        same = 0
        while size == length and same < size and data[start + same] == _WORDS[first + same]:
            same += 1
        if same == length:
            return number
    return 0


@numba.njit  # type: ignore[untyped-decorator]
def _find_calls(data: Bytes) -> Table:
    """Return a row for each call, or no rows if the pickle is not as PyTorch writes them.

    Calls of one `_KIND` share their group and whether they are sends. A call is `_NEEDED` if it
    is unfinished, or defines a value that is used outside it.
    """
    size = len(data)
    calls = np.empty((size // _LEAST_CALL_BYTES + 1, 4), np.int32)
    memo = np.empty((size // _LEAST_MEMO_BYTES + 256, 3), np.int32)
    at = depth = count = memo_size = origin = word = 0
    call, in_entries, finished = -1, False, False
    while at < size:
        start, code = at, data[at]
        width = _ARGUMENT_BYTES[code]
        at += 1 + width
        if width < 0 or at > size:
            break
        number = np.int64(data[start + 1]) if width else 0
        if width == 4:
            for place in range(1, 4):
                number |= np.int64(data[start + 1 + place]) << (8 * place)
        if code in (_PUT, _LONG_PUT):
            if number != memo_size or number >= len(memo):
                break
            owner = count - 1 if count and calls[count - 1, _END] == start else call
            if owner >= 0 and call < 0:
                calls[owner, _END] = at
            memo[number, _ORIGIN], memo[number, _WORD], memo[number, _CALL] = origin, word, owner
            memo_size += 1
            continue
        previous, origin, word = word, start, 0
        if code in (_GET, _LONG_GET):
            if number >= memo_size:
                break
            origin, word, owner = memo[number, _ORIGIN], memo[number, _WORD], memo[number, _CALL]
            if owner >= 0 and owner != call:
                calls[owner, _NEEDED] = 1
        elif code in (_TEXT, _LONG):
            at += number
            if at > size:
                break
            word = _word(data, at - number, number) if code == _TEXT else 0
        elif code == _MARK:
            depth += 1
        elif code in (_SETITEMS, _APPENDS, _TUPLE):
            depth -= 1
            if depth == 2 and call >= 0:
                calls[call, _END] = at
                calls[call, _NEEDED] |= not finished
                call = -1
        elif code == _EMPTY_DICT and depth == 2 and in_entries:
            if call >= 0 or count >= len(calls):
                break
            call, count, finished = count, count + 1, False
            calls[call, _START], calls[call, _END] = start, 0
            calls[call, _KIND], calls[call, _NEEDED] = 2 * start, 0
        elif code == _STOP and call < 0:
            return calls[:count]
        if depth == 1 and code in (_TEXT, _GET, _LONG_GET):
            in_entries = word == _ENTRIES
        elif depth == 3 and call >= 0:
            finished |= word == _COMPLETED
            if previous == _GROUP:
                calls[call, _KIND] = 2 * origin + calls[call, _KIND] % 2
            elif previous == _IS_P2P and code == _TRUE:
                calls[call, _KIND] |= 1
    return calls[:0]
