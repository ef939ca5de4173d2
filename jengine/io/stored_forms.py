"""`quantize="stored"`: a checkpoint's own codes and scales, rearranged into the engine's words and never rounded."""

import fnmatch
import math
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jengine.errors import ConfigError
from jengine.io.quantisation_config import Scheme
from jengine.io.stored import Box, Coded, Stored
from jengine.kernels.codes import TABLES, WORD, Form, Shape, Values
from jengine.model import Architecture, TensorSpec
from jengine.model.checkpoint_map import Index, Spelling, Transposed, assemble, piece_shape
from jengine.model.loaded import require_finite
from jengine.transforms.quantise import usually_quantised

_VALUES: dict[str, Values] = {"fp8": "e4m3", "mxfp4": "e2m1", "int4": "int4"}


class StoredForms:
    """The quantised pieces in the files, by the model's names for its tensors."""

    def __init__(
        self, stored: Mapping[str, Stored], spellings: Mapping[str, Spelling], shapes: Mapping[str, Shape]
    ) -> None:
        self._stored, self._spellings, self._shapes = stored, spellings, shapes

    def form(self, name: str) -> Form | None:
        """None if the files hold the tensor unquantised."""
        shape, forms = self._shapes[name], {}
        for piece, index in self._spellings[name].items():
            coded = self._coded(piece, index)
            # Rows that lie in several pieces have no one grid of blocks.
            whole_rows = isinstance(index, Transposed) or piece_shape(shape, index)[-1] == shape[-1]
            forms[coded.form if coded and whole_rows else None] = piece
        if len(forms) > 1:
            first, second, *_ = forms.values()
            raise ConfigError(
                f'quantize="stored": {first!r} and {second!r} are held as one tensor, and the files have them in '
                'different forms; use "nf4" or "int8"'
            )
        return next(iter(forms))

    def read(self, name: str, form: Form, box: Box) -> np.ndarray:
        """Whole rows of a tensor's words."""
        spelling, shape = self._spellings[name], self._shapes[name]

        def words(piece: str, box: Box) -> np.ndarray:
            coded = self._coded(piece, spelling[piece])
            assert coded is not None
            return _words(coded, piece, (*box[:-1], slice(0, shape[-1])))

        # `_coded` has already turned a transposed piece.
        places = {piece: () if isinstance(at, Transposed) else at[: len(shape) - 1] for piece, at in spelling.items()}
        return assemble(places, form.held_shape(shape), box, words, WORD)

    def _coded(self, piece: str, index: Index) -> Coded | None:
        coded = self._stored[piece].coded
        return coded.transposed() if coded and isinstance(index, Transposed) else coded


def _words(coded: Coded, name: str, box: Box) -> np.ndarray:
    def of_each_row(read: Callable[[Box], np.ndarray]) -> np.ndarray:
        """A block of several rows gives each its own copy, so that FSDP may cut between any two."""
        sizes = list(zip(box, coded.block, strict=True))
        blocks = tuple(slice(at.start // size, math.ceil(at.stop / size)) for at, size in sizes)
        rows = [np.arange(at.start, at.stop) // size - at.start // size for at, size in sizes[:-1]]
        return read(blocks)[np.ix_(*rows)]

    codes, scales = coded.codes(box), of_each_row(coded.scales)
    table = TABLES[coded.values]
    require_finite("quantize", name, scales)
    if not np.isfinite(table).all():
        require_finite("quantize", name, table[np.bincount(codes.ravel(), minlength=len(table)) > 0])
    return coded.form.pack(codes, scales, coded.zero_points and of_each_row(coded.zero_points))


def forms_in_config(architecture: Architecture, schemes: Sequence[Scheme]) -> dict[str, Form]:
    """For a model without files: the config's first scheme, on the usual tensors that the config does not exempt."""
    scheme = schemes[0]

    def has_it(name: str, spec: TensorSpec) -> bool:
        piece = next(iter(architecture.checkpoint.spellings(name, spec.shape)[0]))
        exempt = any(_names(pattern, piece.removesuffix(".weight")) for pattern in scheme.exempt)
        return not exempt and (spec.by_expert or not scheme.experts_only)

    def form(width: int) -> Form:
        block = min(scheme.block[1] or width, width)
        return Form(_VALUES[scheme.values], block, scheme.values == "mxfp4", not scheme.symmetric)

    return {name: form(spec.shape[-1]) for name, spec in usually_quantised(architecture).items() if has_it(name, spec)}


def _names(pattern: str, module: str) -> bool:
    """Whether an entry of a config's list names the module, or one that contains it."""
    if not pattern.startswith("re:"):
        return fnmatch.fnmatchcase(f".{module}.", f"*.{pattern}.*")
    try:
        return re.match(pattern.removeprefix("re:"), module) is not None
    except re.error as error:
        raise ConfigError(f"quantization_config: {pattern!r:.80} is not a regular expression: {error}") from None
