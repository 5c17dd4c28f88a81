"""What the sampling operations take, in the form that both devices' launchers get."""

from __future__ import annotations

from typing import Any, Final, NamedTuple

from keysift.core.dtypes import DType

# A job says what the draw returns.
TOKENS: Final = 0
RAW_LOGPROBS: Final = 1
FILTERED_LOGPROBS: Final = 2
FILTER: Final = 3

# These say of which mass top-p is a share.
OVER_TOP_K: Final = 0
OVER_TOP_K_AND_MIN_P: Final = 1
OVER_ALL: Final = 2

# These say which of top-k, top-p and min-p may be on.
NO_FILTER: Final = 0
ONLY_TOP_P: Final = 1
ANY_FILTER: Final = 2
SORTED_TOP_K: Final = 3
"""Any may be on, and every row has a top-k of at most `MAX_SORTED_K`."""


class Options(NamedTuple):
    name: str
    """The values are `"probs"` or `"logits"`."""
    job: int
    index_dtype: DType
    over: int = OVER_TOP_K
    filters: int = ANY_FILTER
    period: int = 0
    """Unless it is 0, request `r` draws from the stream `r % period`, whether or not it has a seed of its own."""
    top_count: int | None = None
    draft_name: str = "probs"


class Inputs(NamedTuple):
    """Holds arrays, their specs or their buffers, and `None` for an absent one. A plain call has the first seven."""

    values: Any
    top_k: Any = None
    top_p: Any = None
    temperature: Any = None
    min_p: Any = None
    seed: Any = None
    offset: Any = None
    repetition: Any = None
    frequency: Any = None
    presence: Any = None
    allowed: Any = None
    allowed_rows: Any = None
    slots: Any = None
    bias_ids: Any = None
    bias_values: Any = None
    bias_lengths: Any = None
    counts: Any = None
    prompt: Any = None
    drafts: Any = None
    row_ptr: Any = None
    draft_values: Any = None


class Outputs(NamedTuple):
    """A plain call has the first two."""

    tokens: Any
    floats: Any = None
    """Receives a logprob for each row, or the filtered rows."""
    ranks: Any = None
    top_tokens: Any = None
    top_logprobs: Any = None
    lengths: Any = None


class Scalars(NamedTuple):
    """A parameter's number applies where it has no array. A plain call has the first ten."""

    stride: Any
    """Counts the elements from one row of values to the next, as the other strides do for their arrays."""
    inner: Any
    """If it is nonzero, rows come in runs of so many, which start `outer_stride` apart."""
    outer_stride: Any
    top_k: Any
    top_p: Any
    temperature: Any
    min_p: Any
    seed: Any
    offset: Any
    default: Any
    repetition: Any = 1.0
    frequency: Any = 0.0
    presence: Any = 0.0
    allowed_stride: Any = 0
    bias_ids_stride: Any = 0
    bias_values_stride: Any = 0
    counts_stride: Any = 0
    prompt_stride: Any = 0
    draft_values_stride: Any = 0


PARAMETERS = Inputs._fields[1:7]
PENALTIES = Inputs._fields[7:10]
MATRICES = tuple(name.removesuffix("_stride") for name in Scalars._fields[13:])
"""These inputs have a row, and not one number, for each request or slot."""
TABLES = (*PARAMETERS[:-1], *PENALTIES, "bias_lengths", "bias_ids", "bias_values", "counts", "prompt")
"""With `slots`, these inputs have an entry for each slot."""


class Call(NamedTuple):
    options: Options
    inputs: Inputs
    outputs: Outputs
    scalars: Scalars

    @classmethod
    def of(cls, options: Options, *arguments: Any) -> Call:
        """Sorts what either operation passes to a launcher."""
        inputs, outputs = (7, 2) if len(arguments) == 19 else (len(Inputs._fields), len(Outputs._fields))
        end = inputs + outputs
        return cls(options, Inputs(*arguments[:inputs]), Outputs(*arguments[inputs:end]), Scalars(*arguments[end:]))

    @property
    def positions(self) -> int:
        """A request has so many rows."""
        return 1 if self.inputs.drafts is None else int(self.inputs.drafts.shape[1]) + 1

    @property
    def slot_count(self) -> int:
        """A slot must be below this."""
        shapes = [entry_shape(self.inputs, name) for name in TABLES] if self.inputs.slots else []
        return max([shape[0] for shape in shapes if shape], default=2**63 - 1, key=lambda length: length != 1)

    @property
    def period(self) -> int:
        return self.options.period or int(bool(self.inputs.seed and self.inputs.seed.shape))

    @property
    def is_scored(self) -> bool:
        """Whether a second pass over the rows gives the logprobs. The draw does not see raw logits if it edits them."""
        changes_values = self.inputs.bias_ids or self.inputs.counts or self.inputs.prompt
        return self.options.top_count is not None or bool(self.options.job == RAW_LOGPROBS and changes_values)

    @property
    def draw_job(self) -> int:
        if self.inputs.draft_values:
            return FILTERED_LOGPROBS
        return TOKENS if self.is_scored and self.options.job == RAW_LOGPROBS else self.options.job


def entry_shape(inputs: Inputs, name: str) -> tuple[int, ...]:
    """Returns the axes along which an input has an entry for each request or slot. An absent input has none."""
    array = getattr(inputs, name)
    return () if array is None else tuple(array.shape[:-1] if name in MATRICES else array.shape)
