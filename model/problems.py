"""How a reader gathers all that stands in a model's way into one refusal."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from shlex import quote

from .errors import ConvloomError

CONVERT_AGAIN = "Convert the model again from its source: the file is damaged or inconsistent."
REPLACE = "Rebuild those layers from the supported operators (docs/operators.md), or cut the model before them."
CALIBRATE = "Quantize it from sample inputs: convloom plan MODEL --board B --calibrate samples.npy"
FIX_SHAPE = "Export the model with a fixed input shape and a batch size of 1."
ENDS = ("input", "output")


class Unsupported(Exception):
    """Why one layer cannot be read."""

    def __init__(self, reason: str, advice: str = CONVERT_AGAIN) -> None:
        super().__init__(reason)
        self.reason, self.advice = reason, advice


def require(condition: object, reason: str, advice: str = CONVERT_AGAIN) -> None:
    if not condition:
        raise Unsupported(reason, advice)


class Problems:
    """One line for all the layers of a kind that share a reason."""

    def __init__(self) -> None:
        self._places: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._advice: dict[str, None] = {}

    @contextmanager
    def of(self, kind: str, index: int) -> Iterator[None]:
        """`kind` is an operator, or one of `ENDS`."""
        try:
            yield
        except Unsupported as problem:
            self._places[kind, problem.reason].append(index)
            self._advice[problem.advice] = None

    def refuse(self, name: str) -> None:
        """Does nothing if there were none."""
        lines = []
        for kind, reason in sorted(self._places, key=lambda key: (key[0] in ENDS, self._places[key][0])):
            indices = self._places[kind, reason]
            numbers = f"{'s' * (len(indices) > 1)} {', '.join(map(str, indices))}"
            place = kind + numbers if kind in ENDS else f"{kind}, layer{numbers}"
            lines.append(f"  {place}: {reason}")
        advice = [line.replace("plan MODEL", f"plan {quote(name)}") for line in self._advice]
        if lines:
            raise ConvloomError("\n".join([f"{name} cannot be compiled:", *lines, *advice]))
