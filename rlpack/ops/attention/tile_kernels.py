# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disallow-untyped-defs=False
"""The Triton kernels of `by_tiles`.

A program holds one strip of rows of one head, and walks the strip's `Spans`: first the whole
tiles, then the masked ones. Each result is written by one program, so sums are deterministic.
Scores are kept in base 2, whose exponential is one instruction.
"""

import math

import triton
import triton.language as tl

from rlpack.ops.attention import tiles

# A kernel can read a global only if it is a constexpr.
_KINDS = tl.constexpr(tiles.KINDS)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST = tl.constexpr(-1e30)  # finite, for a row whose first tiles are masked entirely


@triton.jit
def attend(
    queries,
    outs,
    keys,
    values,
    lses,
    vector_stride,
    spans,
    sight,
    scale,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    CAP: tl.constexpr,
):
    """The output and log-sum-exp of a strip of queries."""
    WIDTH: tl.constexpr = outs.block_shape[2]
    OWN: tl.constexpr = queries.block_shape[0]
    STEP: tl.constexpr = keys.block_shape[0]
    order, bounds, starts, stops = spans
    strip = tl.load(order + tl.program_id(0) // HEADS)
    head = tl.program_id(0) % HEADS
    places = strip * OWN + tl.arange(0, OWN)

    query = _load(queries, strip * OWN, head)
    top = tl.full([OWN], _LOWEST, tl.float32)
    total = tl.zeros([OWN], tl.float32)
    out = tl.zeros([OWN, WIDTH], tl.float32)
    for masked in tl.static_range(_KINDS):
        line = bounds + strip * _KINDS + masked
        for span in range(tl.load(line), tl.load(line + 1)):
            for tile in range(tl.load(starts + span), tl.load(stops + span)):
                key = _load(keys, tile * STEP, head // GROUP)
                scores = _scores(query, key, scale, CAP)
                if masked:
                    rows = tile * STEP + tl.arange(0, STEP)
                    scores = _masked(scores, sight, places[:, None], rows[None, :])
                new_top = tl.maximum(top, tl.max(scores, 1))
                weights = tl.exp2(scores - new_top[:, None])
                shrink = tl.exp2(top - new_top)
                total = total * shrink + tl.sum(weights, 1)
                value = _load(values, tile * STEP, head // GROUP)
                out = _dot(weights, value, out * shrink[:, None])
                top = new_top

    total = tl.where(total == 0, 1.0, total)  # past the last query
    _store(outs, strip * OWN, head, out / total[:, None])
    tl.store(lses + head * vector_stride + places, (top + tl.log2(total)) / _LOG2_E)


@triton.jit
def query_gradient(
    queries,
    outs,
    d_outs,
    d_queries,
    keys,
    values,
    lses,
    alongs,
    vector_stride,
    spans,
    sight,
    scale,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    CAP: tl.constexpr,
):
    """The gradient of a strip of queries. It also fills `alongs` with out . d_out."""
    OWN: tl.constexpr = queries.block_shape[0]
    STEP: tl.constexpr = keys.block_shape[0]
    order, bounds, starts, stops = spans
    strip = tl.load(order + tl.program_id(0) // HEADS)
    head = tl.program_id(0) % HEADS
    places = strip * OWN + tl.arange(0, OWN)

    query = _load(queries, strip * OWN, head)
    d_out = _load(d_outs, strip * OWN, head)
    out = _load(outs, strip * OWN, head)
    along = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(alongs + head * vector_stride + places, along)
    lse = tl.load(lses + head * vector_stride + places) * _LOG2_E

    d_query = tl.zeros(query.shape, tl.float32)
    for masked in tl.static_range(_KINDS):
        line = bounds + strip * _KINDS + masked
        for span in range(tl.load(line), tl.load(line + 1)):
            for tile in range(tl.load(starts + span), tl.load(stops + span)):
                key = _load(keys, tile * STEP, head // GROUP)
                value = _load(values, tile * STEP, head // GROUP)
                scores = _scores(query, key, scale, CAP)
                log_weights = scores - lse[:, None]
                if masked:
                    rows = tile * STEP + tl.arange(0, STEP)
                    log_weights = _masked(log_weights, sight, places[:, None], rows[None, :])
                d_weights = _dot(d_out, value.T, None)
                d_scores = tl.exp2(log_weights) * (d_weights - along[:, None])
                d_query = _dot(_through_cap(d_scores, scores, CAP), key, d_query)
    _store(d_queries, strip * OWN, head, d_query * scale)


@triton.jit
def key_gradients(
    keys,
    values,
    d_keys,
    d_values,
    queries,
    d_outs,
    lses,
    alongs,
    vector_stride,
    spans,
    sight,
    scale,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    CAP: tl.constexpr,
):
    """The gradients of a strip of keys and values. Its tiles are transposed: keys by queries."""
    OWN: tl.constexpr = keys.block_shape[0]
    STEP: tl.constexpr = queries.block_shape[0]
    KEY_HEADS: tl.constexpr = HEADS // GROUP
    order, bounds, starts, stops = spans
    strip = tl.load(order + tl.program_id(0) // KEY_HEADS)
    key_head = tl.program_id(0) % KEY_HEADS
    rows = strip * OWN + tl.arange(0, OWN)

    key = _load(keys, strip * OWN, key_head)
    value = _load(values, strip * OWN, key_head)
    d_key = tl.zeros(key.shape, tl.float32)
    d_value = tl.zeros(value.shape, tl.float32)
    for masked in tl.static_range(_KINDS):
        line = bounds + strip * _KINDS + masked
        for span in range(tl.load(line), tl.load(line + 1)):
            # One loop over tiles and a group's heads keeps the loads of both in one pipeline.
            for step in range(tl.load(starts + span) * GROUP, tl.load(stops + span) * GROUP):
                start = step // GROUP * STEP
                head = key_head * GROUP + step % GROUP
                places = start + tl.arange(0, STEP)
                query = _load(queries, start, head)
                d_out = _load(d_outs, start, head)
                lse = tl.load(lses + head * vector_stride + places) * _LOG2_E
                along = tl.load(alongs + head * vector_stride + places)
                scores = _scores(key, query, scale, CAP)
                log_weights = scores - lse[None, :]
                if masked:
                    log_weights = _masked(log_weights, sight, places[None, :], rows[:, None])
                weights = tl.exp2(log_weights)
                d_weights = _dot(value, d_out.T, None)
                d_value = _dot(weights, d_out, d_value)
                d_scores = weights * (d_weights - along[None, :])
                d_key = _dot(_through_cap(d_scores, scores, CAP), query, d_key)
    _store(d_keys, strip * OWN, key_head, d_key * scale)
    _store(d_values, strip * OWN, key_head, d_value)


@triton.jit
def _load(descriptor, row, head):
    block = descriptor.load([row, head, 0])
    return block.reshape(block.shape[0], block.shape[2])


@triton.jit
def _store(descriptor, row, head, block):
    block = block.to(descriptor.dtype).reshape(block.shape[0], 1, block.shape[1])
    descriptor.store([row, head, 0], block)


@triton.jit
def _dot(left, right, total):
    """total + left @ right, in the dtype of `right`. fp32 keeps its precision."""
    return tl.dot(left.to(right.dtype), right, total, input_precision="tf32x3")


@triton.jit
def _scores(left, right, scale, CAP: tl.constexpr):
    products = _dot(left, right.T, None)
    if CAP is None:
        scores = products * (scale * _LOG2_E)
    else:
        tanh = 2 * tl.sigmoid(products * (2 * scale / CAP)) - 1
        scores = tanh * (CAP * _LOG2_E)
    return scores


@triton.jit
def _through_cap(d_scores, scores, CAP: tl.constexpr):
    if CAP is not None:
        tanh = scores / (CAP * _LOG2_E)
        d_scores *= 1 - tanh * tanh
    return d_scores


@triton.jit
def _masked(scores, sight, places, rows):
    """-inf where the query at one of `places` does not see the key in one of `rows`."""
    sees = (tl.load(sight[0] + rows) <= places) & (places < tl.load(sight[1] + rows))
    if len(sight) > 2:
        sees &= tl.load(sight[2] + rows) >= tl.load(sight[3] + places)
    return tl.where(sees, scores, float("-inf"))
