"""Numbers and sizes as domain XML writes them."""

_UNITS = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtpe", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


def number(text: str | None, what: str) -> int:
    digits = (text or "").strip()
    if not (digits.isascii() and digits.isdecimal() and len(digits) <= 20):
        raise ValueError(f"{what} is {digits[:40]!r}, not a whole number")
    return int(digits)


def size_bytes(text: str | None, unit: str | None, what: str) -> int:
    scale = _UNITS.get((unit or "KiB").strip().lower())
    if scale is None:
        raise ValueError(f"{what} has the unknown unit {unit!r}")
    return number(text, what) * scale
