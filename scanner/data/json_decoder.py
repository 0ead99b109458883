"""A JSON decoder for input files, in which one oversized value does not affect the others."""

import json
import re
from typing import Any

# Far below the recursion limit, so that results do not depend on the Python version or stack size.
MAX_JSON_DEPTH = 256

_STRING_OR_BRACKET_PATTERN = re.compile(r'"(?:[^"\\]|\\.)*+"?|([\[{])|([\]}])', re.DOTALL)


class LimitedJSONDecoder(json.JSONDecoder):
    """Decodes each array or object that is nested deeper than `MAX_JSON_DEPTH` as null.

    An integer with more digits than Python converts is decoded as a string.
    """

    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        """Return the value that starts at index `idx` of `s`, and the index of its end."""
        try:
            value, end = super().raw_decode(s, idx)
            bracket_count = s.count("[", idx, end) + s.count("{", idx, end)
            if bracket_count <= MAX_JSON_DEPTH or not _exceeds_max_depth(value):
                return value, end
        except json.JSONDecodeError:
            raise
        except (RecursionError, ValueError):
            pass
        text, end = _remove_deep_values(s, idx)
        try:
            return json.loads(text, strict=self.strict, parse_int=_parse_integer), end
        except json.JSONDecodeError as error:
            raise json.JSONDecodeError(error.msg, s, idx) from None


def _exceeds_max_depth(value: object) -> bool:
    containers: list[Any] = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_JSON_DEPTH):
        containers = [
            child
            for container in containers
            for child in (container.values() if type(container) is dict else container)
            if type(child) in (dict, list)
        ]
        if not containers:
            return False
    return True


def _remove_deep_values(text: str, start: int) -> tuple[str, int]:
    """Return the container at `start` with null for each value that is too deep, and its end."""
    if text[start] in "[{":
        fragments, fragment_start, depth = [], start, 0
        for token in _STRING_OR_BRACKET_PATTERN.finditer(text, start):
            if token[1]:
                depth += 1
                if depth == MAX_JSON_DEPTH + 1:
                    fragments.append(text[fragment_start : token.start()])
            elif token[2]:
                depth -= 1
                if depth == MAX_JSON_DEPTH:
                    fragment_start = token.end()
                elif depth == 0:
                    return "null".join(
                        [*fragments, text[fragment_start : token.end()]]
                    ), token.end()
    raise json.JSONDecodeError("Expecting a complete array or object", text, start)


def _parse_integer(digits: str) -> int | str:
    try:
        return int(digits)
    except ValueError:
        return digits
