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
    rf"(?P<sign>(?<![\w)\]])-)?[$€£]?(?P<digits>{_DIGITS})(?:[eE](?P<exponent>[-+]?\d{{1,3}})(?!\d))?"
    rf"(?: ?/ ?(?P<divisor>-?(?:{_DIGITS})))?",
    re.ASCII,
)
# A heading in Markdown, such as "#### Step 1" or "#### 1. Add", is not a mark.
_MARK = re.compile(r"\\(?:boxed|fbox) ?\{|####(?=\s*[-+$€£.]*\d)(?!\s*\d+[.)] +\S)")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac ?(?:\{([^{}]*)\}|(\d)) ?(?:\{([^{}]*)\}|(\d))")
_SPELLINGS = {"{,}": ",", ",\\!": ",", "\\,": "", "\\!": "", "\\$": "$", "\N{MINUS SIGN}": "-"}
_UNIT = re.compile(r"\^(?:\{?\\circ\}?)|(?<=\})\^\d|\\(?:text|textbf|mathrm|mathbf|mbox|left|right)\b")
_ONLY_DIGITS = re.compile(r"[-+\d.,'\s]+")
_MOST_DIGITS = 200


def numeric_answer(row: Mapping[str, Any], completion: str) -> float:
    """1 if the completion's final number equals that of the row's `answer`, and otherwise 0.

    Raises:
        DatumError: If the row has no `answer` with a number.
    """
    answer = next((x for key, x in row.items() if key.strip().lower() == "answer"), None)
    answer = row.get("answer", answer)
    if isinstance(answer, bool) or not isinstance(answer, str | int | float):
        raise DatumError(
            f"answer: expected a number or a text, got {answer!r:.80}; data.columns.answer names another column"
        )
    if _ONLY_DIGITS.fullmatch(str(answer)) and len(_NUMBER.findall(str(answer))) > 1:
        raise DatumError(f"answer: expected one number, written like 1250.5 or 1,250.5, got {answer!r:.80}")
    if (expected := final_number(str(answer))) is None:
        raise DatumError(f"answer: expected a final number in {str(answer)[-80:]!r}")
    return float(final_number(completion) == expected)


def final_number(text: str) -> Fraction | None:
    r"""The number that a text gives as its answer, exactly, or None.

    It is the one in the last `\boxed{}` or after the last `####`, whichever comes later. A text with neither gives its
    last number. A box that holds several numbers or a formula gives None.
    """
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    text = _LATEX_FRACTION.sub(lambda x: f"{x[1] or x[2]}/{x[3] or x[4]}", text)
    marks = list(_MARK.finditer(text))
    if not marks:
        numbers = list(_NUMBER.finditer(text))[-1:]
    elif marks[-1][0].startswith("#"):
        numbers = list(_NUMBER.finditer(text[marks[-1].end() :]))[:1]
    else:
        boxed = _UNIT.sub("", _up_to_closing_brace(text[marks[-1].end() :])).rpartition("=")[2]
        numbers = [] if re.search(r"\\[a-zA-Z]|[\^!]", boxed) else list(_NUMBER.finditer(boxed))
    return _value(numbers[0]) if len(numbers) == 1 else None


def _up_to_closing_brace(text: str) -> str:
    """Empty if the box is never closed, since the number in it may have been cut off."""
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[: brace.start()]
    return ""


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _MOST_DIGITS:
        return None
    value = Fraction(number["digits"].replace(",", "")) * Fraction(10) ** int(number["exponent"] or 0)
    divisor = Fraction((number["divisor"] or "1").replace(",", ""))
    if not divisor:
        return None
    return -value / divisor if number["sign"] else value / divisor
