"""A drafter that knows the answers, since a random model accepts no real draft."""

from random import Random

import torch

from kt_service.runner.offload.stream import upload


def draft_from(core, texts, acceptance=0.7, seed=0):
    """From now on, a draft is the token of its request's text with that chance, and else a wrong one or none.

    The core's own drafter still runs. The positions come from the device, as the host may not know them yet.
    """
    drafter, random = core.runner.drafter, Random(seed)
    propose = type(drafter).propose

    def spoiled(token):
        return token if random.random() < acceptance else random.choice([token ^ 1, token ^ 1, -1])

    def from_texts(chunks, batch, sampled, graphs):
        propose(drafter, chunks, batch, sampled, graphs)
        length = max(chunk.reach for chunk in chunks)
        known = [[*map(spoiled, texts[chunk.sequence.id]), *[-1] * length][:length] for chunk in chunks]
        positions = batch.positions.view(-1, 1 + chunks[0].drafts)[: len(chunks), 1:]
        drafts = upload(known, torch.int32, positions.device).gather(1, positions.long())
        return drafts.masked_fill_((drafts < 0).cumsum(1) > 0, -1)

    drafter.propose = from_texts
