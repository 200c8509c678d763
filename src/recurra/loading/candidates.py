"""Chooses one of a file's recurrent layers by name, or says what there is to choose from."""

import re
from collections.abc import Collection, Mapping

_MOST_LISTED = 40


def chosen(prefix: str | None, listed: Mapping[str, str], unlisted: Collection[str] = ()) -> str:
    """`listed` maps names to remarks. Whole words of a name will do if they fit no other."""
    for name in () if prefix is None else (prefix, f"{prefix}."):
        if name in listed or name in unlisted:
            return name
    words = re.compile(re.sub(r"^(?=\w)|(?<=\w)$", r"\\b", re.escape(prefix or "")))
    fitting = [name for name in listed if words.search(name)]
    if len(fitting) == 1:
        return fitting[0]
    names = fitting or list(listed)
    lines = [f"\n  {name!r}  {listed[name]}".rstrip() for name in names[:_MOST_LISTED]]
    if len(names) > _MOST_LISTED:
        lines.append(f"\n  and {len(names) - _MOST_LISTED} more")
    problem = f"{len(names)} recurrent layers" if fitting else f"no recurrent layer at {prefix!r}"
    raise ValueError(f"it holds {problem}; choose one with prefix:{''.join(lines)}")
