"""Parses YAML, and leaves its scalars as text, so that `NO`, `0755` and `12.10` mean what the writer sees."""

from typing import Any

import yaml

from executor.documents.limits import MAX_BYTES, MAX_DEPTH, OverLimit, without_duplicates

_TAG = "tag:yaml.org,2002:"
_MERGE, _NULL = f"{_TAG}merge", f"{_TAG}null"


class _Loader(yaml.SafeLoader):
    """A YAML loader that leaves scalars as text, and keeps to the limits on a document."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [resolver for resolver in resolvers if resolver[0] in (_NULL, _MERGE)]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    # No key takes a set or bytes, so those tags are unknown. None stands for an unknown tag.
    yaml_constructors = {
        tag: yaml.SafeLoader.yaml_constructors[tag] for tag in (None, _NULL, f"{_TAG}seq", f"{_TAG}map")
    } | {
        _TAG + name: yaml.SafeLoader.construct_yaml_str
        for name in ("str", "bool", "int", "float", "timestamp")
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = self._characters = 0
        self._anchored: dict[str, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Builds a node within the limits. An alias counts as all that it stands for, or a small file could
        expand into a huge or endless document."""
        event = self.peek_event()  # type: ignore[no-untyped-call]
        values, characters = self._values, self._characters
        if self._depth > MAX_DEPTH:
            raise RecursionError
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.ScalarEvent):
            self._characters += len(event.value)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchored:
                # The alias is inside its own anchor.
                raise RecursionError
            self._values += self._anchored[event.anchor][0]
            self._characters += self._anchored[event.anchor][1]
        elif event.anchor:
            self._anchored[event.anchor] = self._values - values, self._characters - characters
        # A key has no index, and is not a value.
        self._values += index is not None
        OverLimit.check(self._values)
        if self._characters > MAX_BYTES:
            raise OverLimit(f"its aliases make it larger than the limit of {MAX_BYTES >> 20} MiB")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE]
        without_duplicates((key.value, None) for key in keys)
        for key in keys:
            # A variable may be called NULL.
            if key.tag == _NULL:
                key.tag = f"{_TAG}str"
        return node


def load(text: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(" ".join(part for part in (error.context, error.problem) if part) + where) from error
    except (yaml.YAMLError, OverflowError) as error:
        # PyYAML hands the number in an escape such as \UFFFFFFFF to chr() unchecked.
        raise ValueError(" ".join(str(error).split())) from error
