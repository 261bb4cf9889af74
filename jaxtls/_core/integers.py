"""Integer arithmetic for sizes and indices."""


def ceil_divide(numerator: int, denominator: int) -> int:
    """Return `numerator / denominator`, rounded up to an integer."""
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return ceil_divide(value, multiple) * multiple


def round_up_to_bucket(count: int, bucket_count: int = 8) -> int:
    """Round `count` up to one of `bucket_count` equally spaced sizes per power of two."""
    return round_up(count, max((1 << (count - 1).bit_length()) // (2 * bucket_count), 1))
