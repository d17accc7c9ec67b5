"""From text to explanations."""

from __future__ import annotations

import re
import traceback
from functools import lru_cache

from layoutalg.diagnostics import Rule, catalogue
from layoutalg.diagnostics.arguments import fold, suggestion
from layoutalg.diagnostics.rules.explain import EXPLAIN_UNKNOWN
from layoutalg.diagnostics.rules.values import BAD_ARGUMENT
from layoutalg.explain import (
    about_arrays,
    about_mma,
    about_registers,
    about_sparsity,
    about_tma,
    about_tmem,
    about_wgmma,
)
from layoutalg.explain.matching import Raised, letters, matches, messages_in
from layoutalg.explain.model import Explanation, program
from layoutalg.explain.readings import reading

_AREAS = about_tmem, about_sparsity, about_mma, about_wgmma, about_registers, about_arrays, about_tma
_TOPICS: tuple[Explanation, ...] = tuple(topic for area in _AREAS for topic in area.TOPICS)
_CODE = re.compile(r"(?:error|warning) ?\[([^\[\]]{1,80})\]", re.IGNORECASE)
_SHORTEST_PART, _MOST_GUESSES = 12, 3  # letters of a message that can stand for it, and topics that they may fit
_LONGEST_NAME = 64
_TAIL = 1 << 18  # of a long log, only this many characters are read: the error is at the end


def topics() -> dict[str, Explanation]:
    """The explanations of JAX's messages, by name."""
    return {topic.name: topic for topic in _TOPICS}


def explain(text: str | BaseException) -> tuple[Explanation, ...]:
    """Explains a rule's code, a topic's name, a message, an exception or a whole traceback.

    Case and line breaks do not matter. Where a message's numbers show the fault, the cause opens with them. A
    traceback's files say whose message it is. If the text holds several errors, the last raised comes first.
    Text that is not known raises `LayoutError`: the answer is never empty.

    >>> explain("NotImplementedError: tmem cannot be\\n sliced along rows")[0].limit
    'both'
    >>> explain("Thread_Count")[0].limit
    'hardware'
    """
    if isinstance(text, BaseException):
        files = "".join(f"{frame.f_code.co_filename}\n" for frame, _ in traceback.walk_tb(text.__traceback__))
        text = f"{files}{type(text).__name__}: {text}"
    if not isinstance(text, str):
        raise BAD_ARGUMENT.error(f"explain takes text or an exception, not {text!r}")
    text = text[-_TAIL:]
    by_spelling = _by_spelling()
    named = [by_spelling[key] for key in map(fold, (text, *_CODE.findall(text))) if key in by_spelling]
    if found := named or _by_message(text) or _by_part(text):
        return tuple(dict.fromkeys(found))
    words = " ".join(text.split())
    quoted = repr(words) if len(words) <= _LONGEST_NAME else f"the text that ends {words[-_LONGEST_NAME:]!r}"
    hint = suggestion(words, (known.name for known in by_spelling.values())) if len(words) <= _LONGEST_NAME else ""
    raise EXPLAIN_UNKNOWN.error(f"{quoted} is not a code or a message that layoutalg knows{hint}")


@lru_cache(maxsize=1)
def _by_spelling() -> dict[str, Explanation]:
    return {fold(known.name): known for known in (*_TOPICS, *map(_of_rule, catalogue().values()))}


def _of_rule(rule: Rule) -> Explanation:
    title = f"{'a warning' if rule.severity == 'warning' else 'an error'} from layoutalg"
    return Explanation(rule.code, title, rule.origin, rule.reason, program(rule.passing), failing=program(rule.failing))


def _by_message(text: str) -> list[Explanation]:
    by_template = {template: topic for topic in _TOPICS for template in topic.messages}
    found: dict[str, Explanation] = {}
    for raised in dict.fromkeys(messages_in(text)):
        for template in matches(raised.message, by_template):
            explanation = _fitted(by_template[template], template, raised)
            found.setdefault(explanation.name, explanation)
    return list(found.values())


def _fitted(topic: Explanation, template: str, raised: Raised) -> Explanation:
    """`topic` as it applies to one error: to the instruction that raised it, and to its numbers."""
    doubt = ""
    if on_hopper := about_wgmma.SHARED_MESSAGES.get(template):
        if "wgmma" in raised.modules:
            topic = on_hopper
        elif "tcgen05" not in raised.modules:
            doubt = f"That is for tcgen05. wgmma raises the same words: see {on_hopper.name}, or paste the traceback."
    parts = reading(topic.name, raised.message), topic.cause, doubt
    return topic._replace(cause=" ".join(filter(None, parts)))


def _by_part(text: str) -> list[Explanation]:
    """People also type the few words that they remember."""
    if "Traceback (" in text:
        return []
    part = letters(text.rpartition("Error:")[2])
    found = [topic for topic in _TOPICS if any(part in letters(message) for message in topic.messages)]
    return found if len(part) >= _SHORTEST_PART and len(found) <= _MOST_GUESSES else []
