"""Places documents in rows of a fixed length, and numbers their tokens."""

from stoker.arrays import Array, Ints
from stoker.kernels.native import inline, kernel


@inline
def _mark(tree: Ints, room: int, is_there: bool) -> None:
    node = len(tree) // 2 + room
    tree[node] = room if is_there else 0
    while node > 1:
        node //= 2
        tree[node] = max(tree[2 * node], tree[2 * node + 1])


@kernel
def best_fit(counts: Ints, length: int, tree: Ints, first: Ints, after: Array, out: Array) -> int:
    """Put each document, longest first, in the fullest row that has room, or else in a new row.

    There are `counts[size]` documents of each size. Writes the rows' numbers to `out`, and returns
    their count. The rows that have `room` left form a linked list: `first[room]`, which starts as
    -1, and then `after[row]`. `tree` is a zeroed heap with a leaf for each amount of room, in which
    a node holds the most room below it.
    """
    count, document, leaves = 0, 0, len(tree) // 2
    for size in range(len(counts) - 1, 0, -1):
        for _ in range(counts[size]):
            if tree[1] < size:
                row, room = count, length
                count += 1
            else:
                node = 1
                while node < leaves:
                    node = 2 * node if tree[2 * node] >= size else 2 * node + 1
                room = node - leaves
                row = first[room]
                first[room] = after[row]
                if first[room] < 0:
                    _mark(tree, room, False)
            out[document], room = row, room - size
            document += 1
            if room:
                after[row], first[room] = first[room], row
                _mark(tree, room, True)
    return count


@kernel
def list_by_row(
    lengths: Array, cursors: Ints, rows: Array, numbers: Array, offsets: Array, documents: Array
) -> None:
    """Number the rows by their first documents, and list the `documents` of each from its offset.

    `rows` is from `best_fit`, and both rows of `cursors` tell where each size starts in it.
    `numbers` starts as -1 for each row, and `offsets` as 0, with two entries more than that.
    """
    count = 0
    for document in range(len(lengths)):
        size = lengths[document]
        if size:
            at = cursors[0, size]
            cursors[0, size] += 1
            if numbers[rows[at]] < 0:
                numbers[rows[at]] = count
                count += 1
            rows[at] = numbers[rows[at]]
            offsets[rows[at] + 2] += 1
    for row in range(count):
        offsets[row + 2] += offsets[row + 1]
    # Each row's entry moves from its start to its end, which is the start of the next.
    for document in range(len(lengths)):
        size = lengths[document]
        if size:
            row = rows[cursors[1, size]]
            cursors[1, size] += 1
            documents[offsets[row + 1]] = document
            offsets[row + 1] += 1


@kernel
def number_tokens(counts: Ints, sizes: Ints, by_segment: bool, out: Ints) -> None:
    """Fill each row of `out` with position ids, or segment ids. Its padding gets 0.

    A row holds `counts[row]` pieces, whose `sizes` lie end to end.
    """
    piece = 0
    for row in range(len(counts)):
        at = 0
        for segment in range(counts[row]):
            tokens = out[row, at : at + sizes[piece]]
            if by_segment:
                for token in range(len(tokens)):
                    tokens[token] = segment + 1
            else:
                for token in range(len(tokens)):
                    tokens[token] = token
            at += sizes[piece]
            piece += 1
        out[row, at:] = 0
