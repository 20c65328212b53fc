"""Guesses where later prompts will part from this one. A recurrent state or a window can be saved only in passing."""

from collections.abc import Iterable

from kt_service.common.records import PAGE_TOKENS

MIN_GAIN = 2 * PAGE_TOKENS  # fewer tokens are worth neither a snapshot nor a wait
# From the prompt's end. A chat's next turn often lacks the last few tokens, which open the answer. Another chat with
# the same system prompt parts before the first message.
DISTANCES = (8, 128, 512, 2048)
GAIN_PER_DISTANCE = 4  # a guess further back must save more


def choose_marks(resumed: int, prompt_length: int, forks: Iterable[int]) -> list[int]:
    """The positions to save at, in order. `forks` are those where other prompts are known to part from this one."""
    guesses = [prompt_length - d for d in DISTANCES if prompt_length - d - resumed >= GAIN_PER_DISTANCE * d]
    marks = [resumed]
    for position in sorted(map(page_edge, [*forks, *guesses])):
        if position >= marks[-1] + MIN_GAIN:
            marks.append(position)
    return marks[1:]


def page_edge(position: int) -> int:
    return position - position % PAGE_TOKENS


def shared_length(ours: list[int], theirs: list[int], most: int) -> int:
    """In whole pages. Its time grows with the result, not with the lists."""
    end, shared, stride = min(len(ours), len(theirs), most), 0, PAGE_TOKENS
    while stride >= PAGE_TOKENS:
        if shared + stride <= end and ours[shared : shared + stride] == theirs[shared : shared + stride]:
            shared, stride = shared + stride, 2 * stride
        else:
            end, stride = min(end, shared + stride - 1), stride // 2
    return shared
