"""YAML whose scalars stay text, so that `NO`, `0755` and `12.10` mean what the writer sees."""

from typing import Any

import yaml

from executor.documents import without_duplicates

_MERGE = "tag:yaml.org,2002:merge"
_KEPT = ("tag:yaml.org,2002:null", _MERGE)
_MAX_MERGED = 10_000


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE)
        without_duplicates((key.value, None) for key in keys)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > _MAX_MERGED:
            raise ValueError(f"a table has more than the limit of {_MAX_MERGED} keys")


def load(text: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(" ".join(filter(None, (error.context, error.problem))) + where) from error
    except (yaml.YAMLError, LookupError, AttributeError, TypeError) as error:
        # Explicit tags such as !!int let PyYAML's own errors through.
        raise ValueError(" ".join(str(error).split())) from error
