"""OpenAI's `/v1/completions` and `/v1/chat/completions`."""

from kt_service.server.api.openai.chat import ChatCall
from kt_service.server.api.openai.completions import TextCall

__all__ = ["ChatCall", "TextCall"]
