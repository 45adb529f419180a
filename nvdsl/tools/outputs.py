"""The `writes` and `returns` of `torch_op` and `jax_op`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence

from nvdsl.core.errors import ArgumentError

Like = str | Callable[..., object]  # an argument's name, or a function of arguments by their names


class Outputs:
    """The arguments that an operator updates, and those that it has `made` and returns."""

    def __init__(self, writes: str | Sequence[str], returns: Mapping[str, Like] | None) -> None:
        self.written = (writes,) if isinstance(writes, str) else tuple(writes)
        self.made = dict(returns or {})
        if not self.written and not self.made:
            raise ArgumentError(
                "an operator with no output would be optimised away; "
                'name its outputs, as in writes="y" or returns={"out": "x"}'
            )
        self._sources = {
            name: [like] if isinstance(like, str) else list(inspect.signature(like).parameters)
            for name, like in self.made.items()
        }

    def check(self, label: str, parameters: Collection[str], arrays: Collection[str]) -> None:
        """Refuse a name that is none of the `parameters` of `label`, or should be of `arrays`."""

        def require(what: str, names: Collection[str], known: Collection[str]) -> None:
            for name in names:
                if name not in known:
                    raise ArgumentError(
                        f"{what} names {name!r}, but for {label} it can name only "
                        f"{', '.join(known) or 'nothing'}"
                    )

        require("writes", self.written, arrays)
        require("returns", self.made, parameters)
        taken = [name for name in parameters if name not in self.made]
        for name, like in self.made.items():
            if isinstance(like, str):
                require(f"returns[{name!r}]", [like], arrays)
            else:
                require(f"the function for returns[{name!r}]", self._sources[name], taken)

    def like(self, name: str, values: Mapping[str, object]) -> object:
        """The argument that the output `name` is shaped like, or what its function gives."""
        like = self.made.get(name, name)
        if isinstance(like, str):
            return values[like]
        return like(**{source: values[source] for source in self._sources[name]})
