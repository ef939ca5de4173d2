"""Built-in rewards, for `rl.reward=jengine.rewards:NAME` or for a reward of your own to call."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from jengine.errors import DatumError

__all__ = ["final_number", "numeric_answer"]

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A hyphen right after a word, a number or a bracket is not a sign, as in "10-4".
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)\]])-)?[$€£]?(?:(?P<whole>\d+) (?=\d+ ?/ ?\d))?(?P<digits>{_DIGITS})"
    rf"(?:[eE](?P<exponent>[-+]?\d{{1,3}})(?!\d))?(?: ?/ ?(?P<divisor>-?(?:{_DIGITS})))?",
    re.ASCII,
)
# What may stand around a number, as in "x_1 = 5", "2 + 3 = 5" and "5 cm^2".
_BEFORE = re.compile(r"(?:(?:[^\W\d_]| )+=|\\?[A-Za-z]+(?:_\{?\w+\}?)? ?=|[-+*/.\d ]+=)?[ +$€£]*")
_UNIT_POWER = re.compile(r"(?<=[a-z]) ?\^\{?[23](?!\d)\}?")
_UNIT = re.compile(rf"(?:[ %°$€£](?:[^\W\d_]|[-/ .%°$€£]|{_UNIT_POWER.pattern})*)?")
_POWER_OR_ROOT = re.compile(r"(?:\^|√|sqrt(?:\[\d\])?) ?[{(]? ?\Z")
# Words that change the value, and lone letters that are more often variables than units.
_NO_UNIT = re.compile(r"\b(?:hundred|thousand|(?:m|b|tr)illion|dozen|pi|[b-fijknp-rt-z\u03b1-\u03c9]|a(?! \w))\b")
# A heading in Markdown, such as "#### Step 1" or "#### 1. Add", is not a mark.
_MARK = re.compile(r"\\(?:boxed|fbox) ?\{|####(?=\s*[-+$€£.]*\d)(?!\s*\d+[.)] +\S)")
_LATEX_FRACTION = re.compile(r"(\d?)\\[dt]?frac ?(?:\{([^{}]*)\}|(\d)) ?(?:\{([^{}]*)\}|(\d))")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox) ?\{([^{}]*)\}")
_SPELLINGS = {
    r"\{,\}": ",",
    r"\\!|(?<=\d)\\,(?=\d)|\\(?=[$%])": "",
    r"\\[,;: ()]|\\displaystyle|[~\u00a0]": " ",
    r"\^(?:\{\\circ\}|\\circ)": "°",
    "\N{MINUS SIGN}": "-",
}
_LONGEST = 200  # In characters, of a number with its unit.


def numeric_answer(row: Mapping[str, Any], completion: str) -> float:
    """1 if the completion's final number equals that of the row's `answer`, and otherwise 0.

    Raises:
        DatumError: If the row's `answer` is neither one number nor a solution that marks one.
    """
    answer = next((x for key, x in row.items() if key.strip().lower() == "answer"), None)
    answer = row.get("answer", answer)
    if isinstance(answer, bool) or not isinstance(answer, str | int | float):
        raise DatumError(
            f"answer: expected a number or a text, got {answer!r:.80}; data.columns.answer names another column"
        )
    # The last number of an unmarked answer would make 2 the right value of "(1, 2)".
    text = _plain(str(answer))
    if (expected := _quantity(text if (marked := _marked(text)) is None else marked)) is None:
        raise DatumError(
            "answer: expected one number such as 1250.5, 1,250.5 or 3/4, alone, after #### or in \\boxed{}, "
            f"got {str(answer)[-80:]!r}"
        )
    return float(final_number(completion) == expected)


def final_number(text: str) -> Fraction | None:
    r"""The number that a text gives as its answer, exactly, or None.

    It is the one in the last `\boxed{}` or after the last `####`, whichever comes later. A text with neither gives its
    last number, unless that is an exponent or under a root. A mark with several numbers or a formula gives None.
    """
    text = _plain(text)
    if (marked := _marked(text)) is not None:
        return _quantity(marked)
    text = _UNIT_POWER.sub("", _LATEX_TEXT.sub(r" \1 ", text))
    numbers = list(_NUMBER.finditer(text))
    if not numbers or _POWER_OR_ROOT.search(text[: numbers[-1].start()]):
        return None
    return _value(numbers[-1])


def _plain(text: str) -> str:
    for spelling, plain in _SPELLINGS.items():
        text = re.sub(spelling, plain, text)
    # The spaces keep a fraction apart from the digits beside it.
    return _LATEX_FRACTION.sub(lambda x: f"{x[1] and x[1] + ' '}{x[2] or x[3]}/{x[4] or x[5]} ", text)


def _marked(text: str) -> str | None:
    """What the last box holds, or the line after the last `####`."""
    if not (marks := list(_MARK.finditer(text))):
        return None
    rest = text[marks[-1].end() :]
    return rest.lstrip().partition("\n")[0] if marks[-1][0].startswith("#") else _up_to_closing_brace(rest)


def _quantity(text: str) -> Fraction | None:
    """The value of a text that is one number, with at most a name before it and a unit after it."""
    text = " ".join(_LATEX_TEXT.sub(r" \1 ", text).split()).strip("$* ").removesuffix(".")
    before = _BEFORE.match(text)
    if len(text) > _LONGEST or not before or not (number := _NUMBER.match(text[before.end() :])):
        return None
    unit = number.string[number.end() :]
    return _value(number) if _UNIT.fullmatch(unit) and not _NO_UNIT.search(unit) else None


def _up_to_closing_brace(text: str) -> str:
    """Empty if the box is never closed, since the number in it may have been cut off."""
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[: brace.start()]
    return ""


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _LONGEST:
        return None
    value = Fraction(number["digits"].replace(",", "")) * Fraction(10) ** int(number["exponent"] or 0)
    divisor = Fraction((number["divisor"] or "1").replace(",", ""))
    if not divisor:
        return None
    value = int(number["whole"] or 0) + value / divisor
    return -value if number["sign"] else value
