"""How each byte-level BPE tokenizer cuts text into words. A GGUF keeps only a name for that: `tokenizer.ggml.pre`."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    nfc: bool = False
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says otherwise


CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _cl100k(number: str, letters: str = r"\p{L}") -> str:
    return rf"(?i:{CONTRACTION})|{LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"


def _o200k(number: str, ending: str = f"(?i:{CONTRACTION})?", only: str = "", after_signs: str = r"\r\n/") -> str:
    """Words end where a capital follows a small letter. `only` narrows what counts as a letter."""
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    words = f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{SPACES}"


GPT2 = CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
KIMI = r"\p{Han}+|" + _o200k(THREE_DIGITS, only=r"&&[^\p{Han}]", after_signs=r"\r\n")
# DeepSeek's first tokenizers take the letters that have a case, but for these.
UNCASED = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001dfff"
)
IDEOGRAPHS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{UNCASED}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    IDEOGRAPHS,
    r"\p{N}+",
)
DEEPSEEK_V3 = (
    THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
)

PRE_TOKENIZERS = {
    name: rule
    for names, rule in {
        "gpt-2": PreTokenizer((GPT2,)),
        "olmo mpt": PreTokenizer((GPT2,), nfc=True),
        "refact starcoder smollm": PreTokenizer((DIGIT, GPT2)),
        "qwen2 deepseek-r1-qwen": PreTokenizer((_cl100k(DIGIT),), nfc=True),
        "qwen35": PreTokenizer((_cl100k(DIGIT, r"\p{L}\p{M}"),), nfc=True),
        "grok-2": PreTokenizer((_cl100k(DIGIT),)),
        "dbrx glm4 glm5 chatglm-bpe": PreTokenizer((_cl100k(THREE_DIGITS),), whole_words=True),
        "llama-bpe llama3 llama-v3": PreTokenizer((_cl100k(THREE_DIGITS),), whole_words=True, adds_bos=True),
        "gpt-4o": PreTokenizer((_o200k(THREE_DIGITS),), whole_words=True),
        "minimax-m2": PreTokenizer((_o200k(THREE_DIGITS),), nfc=True),
        "tekken": PreTokenizer((_o200k(DIGIT, ending=""),), whole_words=True, adds_bos=True),
        "kimi-k2": PreTokenizer((KIMI,), whole_words=True),
        "deepseek-llm": PreTokenizer(DEEPSEEK_LLM),
        "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", IDEOGRAPHS, DIGIT)),
        "deepseek-v3 joyai-llm": PreTokenizer(DEEPSEEK_V3),
    }.items()
    for name in names.split()
}
# Granite's files say `refact`, but its own tokenizer does not cut out digits first. That shows in spaces before one.
SAME_AS = {("granitemoe", "refact"): "gpt-2"}
