"""What a model would have written for an answer: its reasoning, text, tool calls and stop token."""

import re
import warnings
from contextlib import suppress

from rdk.corpus.documents import Message
from rdk.corpus.template import (
    ANSWER,
    ASKED,
    THOUGHT,
    ChatTemplate,
    Refusal,
    probe_answer,
    spelt_out,
)
from rdk.errors import RdkWarning

_TAG = re.compile(r"<([\w:]*(?:think|thought|reasoning)\w*)>\s*\Z")  # one that is left open


def emitted(template: ChatTemplate, before: list[Message], prompt: str, answer: Message) -> str:
    """`prompt` is `before` as rendered."""
    if len(turns := template.split(answer)) > 1:
        return "".join(emitted(template, before, prompt, turn) for turn in turns)
    calls = answer.get("tool_calls", [])
    text, thought = answer["content"], answer.get("reasoning_content", "").strip()
    inline, closed, rest = text.partition("</think>")
    if closed and (inline.lstrip().startswith("<think>") or _TAG.search(prompt[-64:])):
        # It is in the text already, as the model wrote it.
        own = inline.lstrip().removeprefix("<think>").strip()
        thought = own if thought in own else f"{thought}\n{own}"
        lead = _after_opening(inline, prompt) + closed + rest[: len(rest) - len(rest.lstrip())]
        text, lead = rest.lstrip(), lead if thought == own else _lead(template, prompt, thought)
    else:
        lead = _lead(template, prompt, thought) if thought else ""

    def turn(content: str, reasoning: str) -> str:
        message = answer | {"content": content, "reasoning_content": reasoning}
        return _turn(template, before, prompt, message)

    # With a stand-in it is plain whether the reasoning was rendered: the text might repeat it.
    if thought and template.reasoning and THOUGHT in turn(text and ANSWER, THOUGHT):
        lead = ""
    else:
        thought = ""
    written = turn(lead + text, thought)
    if not shows(written, lead + text):
        written = turn(ANSWER, thought)
        if not (calls or (lead and shows(turn(text, ""), text))):
            message = "the chat template leaves out or alters some answers: counting their own text"
            warnings.warn(message, RdkWarning, stacklevel=2)
        # Some drop the text beside a tool call.
        written = (
            written.replace(ANSWER, lead + text) if ANSWER in written else lead + text + written
        )
    if lost := [call for call in calls if call["function"]["name"] not in written]:
        written = spelt_out(lost) + written
    return written


def skipping_reasoning(template: ChatTemplate, prompt: str) -> str:
    """The prompt and an empty reasoning, after which a thinking model answers at once."""
    if not (template.reasoning or _TAG.search(prompt[-64:])):
        return prompt
    lead = ""
    with suppress(Refusal):
        written = emitted(template, ASKED, template.render(ASKED, ask=True), probe_answer())
        lead = written.partition(ANSWER)[0]
    prompt += lead if lead.strip() else ""
    if opened := _TAG.search(prompt[-64:]):
        return f"{prompt}\n</{opened[1]}>\n\n"
    if template.reasoning and "</think>" in template.source and "</think>" not in prompt[-64:]:
        return f"{prompt}<think>\n\n</think>\n\n"
    return prompt


def sample_of_markup(template: ChatTemplate) -> str:
    """Answers of every kind, to show which special tokens the model writes."""
    samples = []
    for answer in (probe_answer(thought=THOUGHT), probe_answer("", calls=2)):
        with suppress(Refusal), warnings.catch_warnings(action="ignore"):
            samples.append(emitted(template, ASKED, template.render(ASKED, ask=True), answer))
    return "".join(samples)


def _turn(template: ChatTemplate, before: list[Message], prompt: str, answer: Message) -> str:
    # Each answer is rendered as the last: some templates drop earlier turns' reasoning.
    whole = template.render([*before, answer], ask=False)
    if whole.startswith(prompt):
        written = whole[len(prompt) :]
    else:  # it renders the earlier turns anew, or its prompt ends in something of its own
        shared, forced = template.header
        written = template.render([*ASKED, answer], ask=False).partition(ASKED[0]["content"])[2]
        written = written.removeprefix(shared)
        opening = forced.strip()
        if opening and written.lstrip().startswith(opening):
            written = (
                written.lstrip().removeprefix(opening).removeprefix(forced.partition(opening)[2])
            )
    surplus, stop = template.ending
    # The line break after the stop token is the template's, not the model's.
    written = written.removesuffix(surplus).rstrip("\n")
    return written if any(token in written[-64:] for token in template.stops) else written + stop


def _lead(template: ChatTemplate, prompt: str, thought: str) -> str:
    """Reasoning as it would stand before the text, for a template that renders none."""
    if opened := _TAG.search(prompt[-64:]):
        return f"{thought}\n</{opened[1]}>\n\n"
    return f"<think>\n{thought}\n</think>\n\n" if "</think>" in template.source else f"{thought}\n"


def _after_opening(inline: str, prompt: str) -> str:
    """Without the tag, if the prompt has written it already."""
    if not (opened := _TAG.search(prompt[-64:])):
        return inline
    return inline.lstrip().removeprefix(opened[0]).removeprefix(opened[0].strip())


def shows(rendered: str, text: str) -> bool:
    """A template may trim or tidy white space."""
    return text.strip() in rendered or "".join(text.split()) in "".join(rendered.split())
