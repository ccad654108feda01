"""Lays config files over one another, and a Mesos role's settings over them all.

Tables merge key by key. Any other value replaces the one below it, a list too, so that a later layer can
take a privilege away. In a list, "..." stands for the items below.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from executor import documents
from executor.documents import DocumentError

T = TypeVar("T")

_BELOW = "..."
# These keys are read with no task at hand, and so with no role.
NOT_BY_ROLE = ("version", "history", "submit", "queue", "wrapper", "roles")


class Layer(NamedTuple):
    """What one file says, for every role or for one."""

    path: str
    values: dict[str, Any]
    role: str | None = None

    @property
    def name(self) -> str:
        return self.path if self.role is None else f"{self.path}, role {self.role}"

    def has(self, keys: Sequence[str]) -> bool:
        return self._at(keys) is not None

    def extends(self, keys: Sequence[str]) -> bool:
        return isinstance(value := self._at(keys), list) and _BELOW in value

    def _at(self, keys: Sequence[str]) -> Any:
        value: Any = self.values
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value


def _laid_over(below: Any, above: Any, default: Any, key: str = "") -> Any:
    if isinstance(above, dict):
        below, default = (value if isinstance(value, dict) else {} for value in (below, default))
        return below | {
            name: _laid_over(below.get(name), value, default.get(name, ()), f"{key}.{name}".lstrip("."))
            for name, value in above.items()
        }
    if not (isinstance(above, list) and _BELOW in above):
        return above
    if not isinstance(earlier := default if below is None else below, list | tuple):
        raise ValueError(f'`{key}` has "{_BELOW}", but has no list so far to add to')
    if above.count(_BELOW) > 1:
        raise ValueError(f'`{key}` has "{_BELOW}" more than once')
    at = above.index(_BELOW)
    return [*above[:at], *(item for item in earlier if item not in above), *above[at + 1 :]]


def _is_role(name: str) -> bool:
    """Whether a name is a valid Mesos role, by the rules of Mesos's own roles::validate."""
    return name == "*" or all(
        part not in ("", ".", "..", "*")
        and not part.startswith("-")
        and part.isprintable()
        and " " not in part
        for part in name.split("/")
    )


class Stack(Generic[T]):
    """The layers of a config of the type `kind`, in order."""

    def __init__(self, kind: type[T], files: Sequence[tuple[str, dict[str, Any]]]) -> None:
        self._kind, self._defaults = kind, documents.plain(kind())
        self._files = [Layer(path, documents.canonical(document, kind, path)) for path, document in files]
        self._of_roles = [layer for file in self._files for layer in self._roles_in(file)]

    def _roles_in(self, file: Layer) -> Iterator[Layer]:
        tables = file.values.get("roles", {})
        if not isinstance(tables, dict) or not all(isinstance(t, dict | None) for t in tables.values()):
            raise DocumentError(file.path, "`roles` takes a table for each role, as in [roles.NAME.policy]")
        for role, table in tables.items():
            if not _is_role(role):
                raise DocumentError(file.path, f"{role!r} is not a Mesos role", "Correct its name.")
            layer = Layer(file.path, table or {}, role)
            for key in filter(layer.values.__contains__, NOT_BY_ROLE):
                raise DocumentError(
                    layer.name, f"`{key}` cannot differ by role", "Set it for the whole host."
                )
            yield layer._replace(values=documents.canonical(layer.values, self._kind, layer.name))

    @property
    def roles(self) -> list[str]:
        return list(dict.fromkeys(layer.role for layer in self._of_roles if layer.role))

    def layers(self, role: str | None = None) -> list[Layer]:
        """Returns the layers for a role, lowest first: the files, then the tables of the role's parents, then
        its own. So `eng` comes before `eng/ml`."""
        parts = role.split("/") if role else []
        lineage = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
        return self._files + [layer for name in lineage for layer in self._of_roles if layer.role == name]

    def _merged(self, layers: Sequence[Layer], source: str = "the config") -> T:
        values: dict[str, Any] = {}
        for layer in layers:
            try:
                values = _laid_over(values, {**layer.values, "roles": {}}, self._defaults)
            except ValueError as error:
                raise DocumentError(layer.name, str(error), "Write the whole list.") from error
        return documents.convert(values, self._kind, source)

    def _objection(self, layers: Sequence[Layer]) -> str | None:
        try:
            self._merged(layers)
        except DocumentError as error:
            return error.problem
        return None

    def resolve(self, role: str | None = None) -> T:
        """Returns the config for that role. Only the result must be valid, as one layer may complete another.

        A fault is blamed on the earliest layer from which on the result has had that fault."""
        layers = self.layers(role)
        try:
            return self._merged(layers)
        except DocumentError as error:
            problem = error.problem
        while len(layers) > 1 and self._objection(layers[:-1]) == problem:
            layers.pop()
        # This raises the same fault again, under that layer's name.
        return self._merged(layers, layers[-1].name)

    def origins(self, keys: Sequence[str], role: str | None = None) -> list[Layer | None]:
        """Returns the layers that a value comes from, which are several for a list that was added to. None
        stands for the default."""
        found: list[Layer | None] = [None]
        for layer in self.layers(role):
            if layer.has(keys):
                found = [*found, layer] if layer.extends(keys) else [layer]
        return found
